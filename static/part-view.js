// Draws one part. It shows only what the server has confirmed.
import { byId, capitalised, element, localTime, setAttributes, spoken } from "./dom.js";
import * as viewer from "./viewer.js";

export const partUrl = (id, rest = "") => `/v1/inspections/${id}${rest}`;

const exampleUrl = ({ model }, file) => `/v1/models/${encodeURIComponent(model.name)}/versions/${model.version}/${file}`;

const percent = (share) => (share < 0.01 ? "<1%" : share > 0.99 ? ">99%" : `${Math.round(100 * share)}%`);

export const verdictBadge = (verdict, text = verdict) => element("span", { className: `verdict ${verdict}` }, capitalised(text));

// "Something else" has no examples, so the likeliest defect's stand in.
function illustratedQuestion(record, questions, chosen) {
  if (questions[chosen].examples.length) return questions[chosen];
  const chance = (question) => record.concepts[questions.indexOf(question)].probability;
  return questions.filter((one) => one.examples.length && one.kind === "defect").sort((a, b) => chance(b) - chance(a))[0];
}

export function picturesOf({ record, references, questions }) {
  const files = [references[0], ...(illustratedQuestion(record, questions, 0)?.examples ?? [])];
  const own = [record.has_image && "/preview.jpg", "/heatmap.png"].filter(Boolean);
  return [...own.map((rest) => partUrl(record.id, rest)), ...files.map((file) => exampleUrl(record, file))];
}

function drawSummary({ record, sentence, audit }) {
  byId("part-name").textContent = record.part ?? `Part ${record.id.slice(0, 8)}`;
  const product = record.products[0] && !record.reason && `${record.products[0].name} ${percent(record.products[0].probability)}`;
  const details = [record.model.name, product, record.lot, record.station, localTime(record.created_at)];
  byId("part-details").textContent = byId("part-details").title = details.filter(Boolean).join(" · ");
  byId("verdict").replaceChildren(verdictBadge(record.verdict));
  byId("score").textContent = record.score.toFixed(2);
  byId("sentence").textContent = sentence + (audit && !record.review ? " It was drawn for audit." : "");
  byId("gauge-pass").setAttribute("width", `${100 * record.thresholds.review}%`);
  byId("gauge-review").setAttribute("width", `${100 * record.thresholds.reject}%`);
  byId("gauge-score").setAttribute("cx", `${100 * record.score}%`);
}

function drawAnswer(button, concept, present, outcome, isClosed) {
  const isGiven = concept.override === present;
  const effect = isGiven ? (isClosed ? "answered" : "undo") : `→ ${outcome.verdict}`;
  setAttributes(button, { "aria-pressed": isGiven, "aria-description": spoken(concept.name) });
  button.disabled = isClosed;
  Object.assign(button.querySelector("small"), { className: outcome.verdict, textContent: effect });
}

// Rows are reused, so that the keyboard's focus stays where it was.
function drawConcepts({ record, questions }, chosen) {
  const list = byId("concepts");
  while (list.children.length > questions.length) list.lastElementChild.remove();
  while (list.children.length < questions.length) list.append(byId("concept-template").content.firstElementChild.cloneNode(true));
  record.concepts.forEach((concept, index) => {
    const [row, question] = [list.children[index], questions[index]];
    const name = capitalised(spoken(concept.name));
    Object.assign(row.dataset, { index, concept: concept.name });
    row.classList.toggle("chosen", index === chosen);
    row.querySelector(".choose").setAttribute("aria-current", index === chosen);
    row.querySelector(".name").textContent = name;
    row.querySelector(".probability").textContent = percent(concept.probability);
    row.querySelector("progress").value = concept.probability;
    const description = concept.name === "other" ? "Any unlisted defect" : question.description === name ? "" : question.description;
    row.querySelector(".description").textContent = description + (question.kind === "normal" ? " (usual on good parts)" : "");
    drawAnswer(row.querySelector(".present"), concept, true, question.if_present, Boolean(record.review));
    drawAnswer(row.querySelector(".absent"), concept, false, question.if_absent, Boolean(record.review));
  });
}

function drawPictures({ record, questions, references }, chosen, layer) {
  const { name } = questions[chosen];
  const illustrated = illustratedQuestion(record, questions, chosen);
  const examples = illustrated?.examples ?? [];
  const reference = exampleUrl(record, references[0]);
  const showsEvidence = layer === "evidence" && name !== "other";
  const heat = partUrl(record.id, `/heatmap.png${showsEvidence ? `?${new URLSearchParams({ concept: name })}` : ""}`);
  const photo = record.has_image ? partUrl(record.id, "/preview.jpg") : null;
  const regions = showsEvidence ? [] : record.regions;
  viewer.show({ photoSize: record.size, ...(layer === "good" ? { photo: reference, heat: null, regions: [] } : { photo, heat, regions }) });
  byId("layer").hidden = layer !== "good" && !showsEvidence;
  byId("layer").textContent = layer === "good" ? "This is a good part, for comparison ✕" : `Evidence for ${spoken(name)} ✕`;
  byId("reference").src = reference;
  byId("examples-title").textContent = examples.length ? `Examples of ${spoken(illustrated.name)}` : "";
  const alt = "A training example";
  byId("examples").replaceChildren(...examples.map((file) => element("img", { src: exampleUrl(record, file), alt })));
}

function describeEntry(entry) {
  const said = { true: "present", false: "absent", null: "taken back" };
  if (entry.action === "reopen") return "reopened the part";
  if (entry.action === "review") {
    const extras = [entry.new_defect && `new defect: ${entry.new_defect}`, entry.note && `note: ${entry.note}`];
    return [`closed it as ${entry.verdict_after}`, ...extras].filter(Boolean).join("; ");
  }
  const answers = Object.entries(entry.concepts).map(([name, answer]) => `${spoken(name)} ${said[answer]}`);
  return `${answers.join(", ")}; score ${entry.score_before.toFixed(2)} → ${entry.score_after.toFixed(2)}`;
}

function drawLog({ record, log }) {
  const entries = [
    [record.created_at, `Model ${record.model.version}`, `${record.original_verdict}, score ${record.original_score.toFixed(2)}`],
    ...log.map((entry) => [entry.at, entry.actor, describeEntry(entry)]),
  ];
  byId("log-list").replaceChildren(
    ...entries.map(([at, who, what]) =>
      element("li", {}, element("strong", {}, who), `: ${what} `, element("span", { className: "muted" }, localTime(at))),
    ),
  );
}

export function drawPart(part, chosen, layer) {
  byId("empty").hidden = Boolean(part);
  byId("stage").hidden = byId("panel").hidden = !part;
  byId("panel").dataset.id = part?.record.id ?? "";
  if (!part) return;
  drawSummary(part);
  drawConcepts(part, chosen);
  drawPictures(part, chosen, layer);
  drawLog(part);
  const { review, verdict } = part.record;
  byId("closing").hidden = Boolean(review);
  byId("closed").hidden = !review;
  byId("pass").disabled = !part.may_pass;
  for (const id of ["pass", "reject"]) byId(id).classList.toggle("suggested", id === verdict);
}
