"""A part in an inspector's terms: why it has its verdict, and what each answer would do."""

from pydantic import BaseModel, Field

from app.parts import Part
from flawlens.decision import confirmed_defects
from flawlens.inspector import Inspection
from flawlens.manifest import OTHER, ConceptKind
from flawlens.records import LogEntry, Record
from flawlens.result import Verdict


class Outcome(BaseModel):
    verdict: Verdict
    score: float


class Question(BaseModel):
    name: str
    description: str
    kind: ConceptKind
    examples: list[str] = Field(description="Files of the model version.")
    if_present: Outcome
    if_absent: Outcome


class Explanation(BaseModel):
    record: Record
    sentence: str = Field(examples=["Held for review: it may show scratch (47%)."])
    questions: list[Question] = Field(description="In the order of the record's concepts.")
    references: list[str] = Field(description="Good parts, as files of the model version.")
    audit: bool
    may_pass: bool = Field(description="False with a confirmed defect or a useless photo.")
    log: list[LogEntry]


def explain(part: Part, log: list[LogEntry]) -> Explanation:
    record, inspection = part.record, part.inspection
    concepts = {concept.name: concept for concept in inspection.judge.concepts}
    questions = [
        Question(
            name=name,
            description=concepts[name].description,
            kind=concepts[name].kind,
            examples=list(concepts[name].examples),
            if_present=_outcome(inspection, name, True),
            if_absent=_outcome(inspection, name, False),
        )
        for name in (concept.name for concept in record.concepts)
    ]
    return Explanation(
        record=record,
        sentence=_sentence(part, record),
        questions=questions,
        references=_references(inspection),
        audit=part.row["audit"],
        may_pass=not inspection.why_it_cannot_pass,
        log=log,
    )


def _references(inspection: Inspection) -> list[str]:
    manifest = inspection.judge.manifest
    own = manifest.products and manifest.products[inspection.observation.product].reference
    return [own] if own else list(manifest.references)


def _outcome(inspection: Inspection, name: str, present: bool) -> Outcome:
    answers, seen = {**inspection.answers, name: present}, inspection.observation
    score, verdict = inspection.judge.outcome(seen.logits, answers, inspection.thresholds, seen.reason)
    return Outcome(verdict=verdict, score=score)


def _sentence(part: Part, record: Record) -> str:
    inspection = part.inspection
    confirmed = confirmed_defects(inspection.judge.concepts, inspection.answers)
    if record.review:
        action = "Passed" if record.verdict == "pass" else "Rejected"
        found = [*confirmed, *filter(None, [record.review.new_defect])]
        return f"{action} by {record.review.by}{f' for {_spoken(found)}' if found else ''}."
    if confirmed:
        return f"Rejected: an inspector confirmed {_spoken(confirmed)}."
    if record.reason:
        return f"Held: {record.reason[0].lower()}{record.reason[1:]}"
    if record.verdict == "pass":
        if record.original_verdict != "pass":
            return "Passes: the answers rule out what the model suspected."
        return "Passes: it scores like a good part."
    opening = "Rejected" if record.verdict == "reject" else "Held for review"
    named = {concept.name for concept in inspection.judge.concepts[:-1] if concept.kind == "defect"}
    unanswered = [concept for concept in record.concepts if concept.name in named and concept.override is None]
    if not unanswered:
        return f"{opening}: the marked area differs from good parts."
    first = max(unanswered, key=lambda concept: concept.probability)
    guess = f"{_spoken([first.name])} ({min(first.probability, 0.99):.0%})"
    if first.probability > 0.5:
        return f"{opening}: it probably shows {guess}."
    return f"{opening}: the marked area is unusual, and the closest known defect is {guess}."


def _spoken(names: list[str]) -> str:
    return " and ".join("an unnamed defect" if name == OTHER else name.replace("_", " ") for name in names)
