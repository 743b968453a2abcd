"""Thresholds, probabilities and frame limits, from what the exported model says of photos."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from flawlens.decision import Floats, predict_scores
from flawlens.frame_check import FrameStatistics, measure_frame
from flawlens.images import decode
from flawlens.manifest import OTHER, OTHER_DESCRIPTION, Calibration, Concept, FrameLimits, Thresholds
from flawlens.observation import Observation, extract
from flawlens.runtime import Graph
from training.data.samples import Sample
from training.options import TrainOptions
from training.photos import Photos, concept_targets

# The median good part gets this logit for `other`, and 0 is where the highest few begin.
MEDIAN_GOOD_LOGIT = -3.0
# An answer always takes the logit at least this far from "even", whatever the percentiles say.
SURE_LOGIT = 3.0
SHAPE_MARGIN, EXPOSURE_MARGIN, CONTRAST_MARGIN, SHARPNESS_MARGIN = 1.25, 2.0, 0.3, 0.4
# In cosine distance. Gross defects lie within about 0.1 of good parts, and other products beyond 0.2.
LOOK_MARGIN = 0.12
FEW_PARTS = 8  # held out of one product


@dataclass(frozen=True)
class Measured:
    sample: Sample
    seen: Observation
    frame: FrameStatistics


def measure(extractor: Graph, photos: Photos, sample: Sample) -> Measured:
    photo = decode(sample.path)
    frame = photos.framer.frame(photo)
    return Measured(
        sample,
        extract(extractor, photos.framer.geometry, photos.normal, frame, photo.size),
        measure_frame(frame, photo),
    )


def logits_of(measured: Sequence[Measured]) -> Floats:
    return np.stack([one.seen.logits for one in measured])


def exceedance(values: Floats, rate: float) -> tuple[float, float]:
    """A level, and the share of new values expected above it, as near to `rate` as this many values allow.

    A new value is equally likely to fall in each of the n + 1 gaps between n others.
    """
    above = min(max(1, round(rate * (len(values) + 1))), len(values))
    return float(np.sort(values)[-above]), above / (len(values) + 1)


def choose_thresholds(
    good_scores: Floats, groups: Sequence[str], options: TrainOptions, has_rare_product: bool = False
) -> tuple[Thresholds, Calibration]:
    def promise(rate: float) -> tuple[float, float]:
        """Photos of one part rise and fall together, so the parts set a floor under the rate too."""
        level, by_photo = exceedance(good_scores, rate)
        reaching = {group for group, score in zip(groups, good_scores, strict=True) if score >= level}
        return level, max(by_photo, len(reaching) / (len(set(groups)) + 1))

    (reject, false_reject_rate), (review, hold_rate) = promise(options.false_reject_rate), promise(options.hold_rate)
    median = float(np.median(good_scores))
    if reject == review and options.hold_rate > options.false_reject_rate:
        # Too few photos to tell the two rates apart. Parts just past them go to a person, not to scrap.
        reject = min(review + (review - median) / 2, (review + 1) / 2)
    if has_rare_product:  # its scale is a guess, so its doubtful parts go to a person too
        reject = max(reject, min(review + 2 * (review - median), (review + 1) / 2))
    return Thresholds(review=review, reject=reject), Calibration(
        good_parts=len(set(groups)), false_reject_rate=false_reject_rate, hold_rate=hold_rate, median_score=median
    )


def rates_among(held_out: Sequence[Sample], options: TrainOptions) -> TrainOptions:
    """Parts that a model held are about the line's worst twentieth, so the line's rates are far higher among them.

    A new model ranks them otherwise, so at most half of them are held.
    """
    doubted = sum(sample.doubted for sample in held_out) / len(held_out)
    factor = min(1 + doubted * (1 / options.hold_rate - 1), max(1, 0.5 / options.hold_rate))
    return options.model_copy(
        update={name: factor * getattr(options, name) for name in ("false_reject_rate", "hold_rate")}
    )


def usual_peak(maps: Iterable[NDArray[np.float32]], options: TrainOptions) -> float:
    return exceedance(np.array([values.max() for values in maps], np.float64), options.hold_rate)[0]


def platt(logits: Floats, truth: Floats, weights: Floats) -> tuple[float, float]:
    """Slope and bias. Weak priors keep them sane with a handful of examples, and the slope positive."""

    def cost(parameters: Floats) -> float:
        calibrated = np.exp(parameters[0]) * logits + parameters[1]
        misfit = weights @ np.logaddexp(0, np.where(truth == 1, -calibrated, calibrated))
        return float(misfit + 2 * parameters[0] ** 2 + parameters[1] ** 2 / 8)

    log_slope, bias = minimize(cost, np.zeros(2), bounds=[(-6, 3), (None, None)]).x
    return float(np.exp(log_slope)), float(bias)


def calibrate_concepts(
    photos: Photos,
    held_out: Sequence[Measured],
    trained_on: Sequence[Measured],
    unseen_logits: Mapping[Sample, NDArray[np.float32]],
    options: TrainOptions,
) -> list[Concept]:
    """Probabilities are set for a mix of half good and half defective parts, as in a review queue."""
    measured = [*held_out, *(one for one in trained_on if one.sample.defective)]
    targets = concept_targets(photos.concepts, [one.sample for one in measured])
    own = logits_of(measured)
    defective = np.array([one.sample.defective for one in measured])
    synthetic = np.array([one.sample.synthetic for one in measured])
    missing = np.full(len(photos.concepts), np.nan)
    unseen = np.array([unseen_logits.get(one.sample, missing) for one in measured]).reshape(targets.shape)
    unseen[~defective] = own[~defective, :-1]

    concepts = []
    for index, spec in enumerate(photos.concepts):
        truth, logits = targets[:, index], unseen[:, index]
        if (truth[~synthetic] == 1).any() and (truth[~synthetic] == 0).any():
            truth = np.where(synthetic & ~_stand_in(truth, logits, defective & ~synthetic), np.nan, truth)
        for value in (0, 1):  # with no unseen example on one side, training photos have to stand in
            if np.isnan(logits[defective & (truth == value)]).all():
                logits = np.where(truth == value, own[:, index], logits)
        usable = ~np.isnan(truth) & ~np.isnan(logits)
        sides = defective[usable]
        weights = np.where(sides, 1 / max(1, sides.sum()), 1 / max(1, (~sides).sum())) * len(sides) / 2
        slope, bias = platt(logits[usable], truth[usable], weights)
        if options.recipe == "paper":
            low, high = _pooled_percentiles(trained_on, index, photos)
        else:
            low = np.percentile(own[truth == 0, index], 5) if (truth == 0).any() else np.inf
            high = np.percentile(own[truth == 1, index], 95) if (truth == 1).any() else -np.inf
            low, high = min(low, (-SURE_LOGIT - bias) / slope), max(high, (SURE_LOGIT - bias) / slope)
        peak = usual_peak((one.seen.concept_maps[index] for one in held_out), options)
        concepts.append(Concept(**vars(spec), slope=slope, bias=bias, low=low, high=high, usual_peak=peak))
    peaks = np.array([one.seen.anomaly_map.max() for one in held_out], np.float64)
    return [*concepts, describe_other(own[~defective, -1], own[defective & ~synthetic, -1], peaks, options)]


def _stand_in(truth: Floats, unseen_logits: Floats, real: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Synthetic photos count only on a side that has no real, unseen defect."""
    return ~np.isin(truth, truth[real & ~np.isnan(unseen_logits)])


def _pooled_percentiles(trained_on: Sequence[Measured], index: int, photos: Photos) -> tuple[float, float]:
    """Over all training photos, as published. Only some good ones were measured, so each stands for several."""
    good = np.array([not one.sample.defective for one in trained_on])
    weights = np.where(good, len(photos.good) / good.sum(), 1)
    low, high = np.percentile(logits_of(trained_on)[:, index], [5, 95], weights=weights, method="inverted_cdf")
    return float(low), float(high)


def describe_other(good: Floats, defective: Floats, good_peaks: Floats, options: TrainOptions) -> Concept:
    level = exceedance(good, options.hold_rate)[0]
    slope = -MEDIAN_GOOD_LOGIT / max(level - float(np.median(good)), 0.5)
    high = max(level + 2 * SURE_LOGIT / slope, float(np.percentile(defective, 95)) if len(defective) else level)
    return Concept(
        name=OTHER,
        description=OTHER_DESCRIPTION,
        kind="defect",
        slope=slope,
        bias=-slope * level,
        low=float(np.percentile(good, 5)),
        high=high,
        usual_peak=max(level, float(np.percentile(good_peaks, 75))),  # a good part's hottest cell is above its score
    )


def strengthen_answers(concepts: list[Concept], predictor: Graph, reject: float) -> list[Concept]:
    """A confirmed defect rejects by rule. Raise its logit until the score agrees, even with the rest denied."""
    lows = np.array([concept.low for concept in concepts])
    strengthened = []
    for index, concept in enumerate(concepts):
        trials = np.tile(lows, (64, 1))
        trials[:, index] = concept.high + np.arange(64)
        enough = trials[predict_scores(predictor, trials) > reject, index]
        strengthened.append(concept.model_copy(update={"high": float(enough[0])}) if len(enough) else concept)
    return strengthened


def frame_limits(photos: Photos, good: Sequence[Measured], defects: Sequence[Measured]) -> FrameLimits:
    """Wide of everything seen, so that the check holds only frames that are plainly useless."""
    aspects = [width / height for width, height in photos.good_sizes]
    look = LOOK_MARGIN + max(one.seen.unfamiliarity for one in good)
    # A gross defect that training knows is a defect, not another product.
    known = 1.2 * np.percentile([one.seen.unfamiliarity for one in defects], 95) if defects else 0
    limits = limits_around([one.frame for one in good], aspects, max(look, float(known)))
    return limits.model_copy(update={"min_sensor_bits": photos.fewest_sensor_bits})


def limits_around(frames: Sequence[FrameStatistics], aspects: Sequence[float], unfamiliarity: float) -> FrameLimits:
    return FrameLimits(
        min_sensor_bits=min((frame.sensor_bits for frame in frames if frame.sensor_bits), default=None),
        min_aspect=min(aspects) / SHAPE_MARGIN,
        max_aspect=max(aspects) * SHAPE_MARGIN,
        min_brightness=min(frame.brightness for frame in frames) / EXPOSURE_MARGIN,
        max_brightness=max(frame.brightness for frame in frames) * EXPOSURE_MARGIN,
        max_clipped=0.75 + 0.25 * max(frame.clipped for frame in frames),
        min_contrast=min(frame.contrast for frame in frames) * CONTRAST_MARGIN,
        min_sharpness=min(frame.sharpness for frame in frames) * SHARPNESS_MARGIN,
        max_unfamiliarity=unfamiliarity,
    )
