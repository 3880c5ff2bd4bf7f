//! Non-maximum suppression: of boxes that overlap, the best stays.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use rondel_ops::support::prelude::*;

pub fn define(ops: &mut Registry) {
    for signature in [
        "NonMaxSuppression(boxes: float32, scores: float32, max_output_size: int32) \
             -> (selected_indices: int32) { iou_threshold: float = 0.5 }",
        "NonMaxSuppressionV2(boxes: T, scores: T, max_output_size: int32, \
             iou_threshold: T_threshold) -> (selected_indices: int32) { T: type = float32, \
             T_threshold: type = float32 }",
        "NonMaxSuppressionV3(boxes: T, scores: T, max_output_size: int32, \
             iou_threshold: T_threshold, score_threshold: T_threshold) \
             -> (selected_indices: int32) { T: type = float32, T_threshold: type = float32 }",
        "NonMaxSuppressionV4(boxes: T, scores: T, max_output_size: int32, \
             iou_threshold: T_threshold, score_threshold: T_threshold) \
             -> (selected_indices: int32, valid_outputs: int32) { T: type = float32, \
             T_threshold: type = float32, pad_to_max_output_size: bool = false }",
        "NonMaxSuppressionV5(boxes: T, scores: T, max_output_size: int32, \
             iou_threshold: T, score_threshold: T, soft_nms_sigma: T) \
             -> (selected_indices: int32, selected_scores: T, valid_outputs: int32) \
             { T: type = float32, pad_to_max_output_size: bool = false }",
    ] {
        ops.define(signature, |spec| {
            let threshold = spec.attr("iou_threshold").unwrap_or(0.0);
            let pads = spec.attr("pad_to_max_output_size").unwrap_or(false);
            several(move |context| suppress_boxes(context, threshold, pads))
        });
    }
    ops.define(
        "NonMaxSuppressionWithOverlaps(overlaps: float32, scores: float32, \
         max_output_size: int32, overlap_threshold: float32, score_threshold: float32) \
         -> (selected_indices: int32)",
        |_| {
            single(|context| {
                let [count] = args::dims(context.input(1), "the scores")?;
                args::expect_shape(context.input(0), "the overlaps", &[count, count])?;
                let overlaps = context.input(0).as_slice::<f32>()?;
                let scores = context.input(1).as_slice::<f32>()?.iter().copied();
                let kept =
                    Rule::read(context, 2, 0.0)?.select(scores, |a, b| overlaps[a * count + b]);
                values::vector(context, &Vec::from_iter(kept.iter().map(|it| it.index as i32)))
            })
        },
    );
    ops.define(
        "CombinedNonMaxSuppression(boxes: float32, scores: float32, \
         max_output_size_per_class: int32, max_total_size: int32, iou_threshold: float32, \
         score_threshold: float32) -> (nmsed_boxes: float32, nmsed_scores: float32, \
         nmsed_classes: float32, valid_detections: int32) { pad_per_class: bool = false, \
         clip_boxes: bool = true }",
        |spec| {
            let pads_per_class = spec.attr("pad_per_class")?;
            let clips = spec.attr("clip_boxes")?;
            several(move |context| combined(context, pads_per_class, clips))
        },
    );
}

/// The intersection over the union. Either pair of opposite corners may be given.
fn overlap(a: [f32; 4], b: [f32; 4]) -> f32 {
    let extent = |edges: [f32; 4], axis: usize| {
        (edges[axis].min(edges[axis + 2]), edges[axis].max(edges[axis + 2]))
    };
    let area = |edges| {
        [0, 1].map(|axis| extent(edges, axis)).iter().map(|(low, high)| high - low).product::<f32>()
    };
    let shared = |axis| {
        let [(a_low, a_high), (b_low, b_high)] = [a, b].map(|edges| extent(edges, axis));
        (a_high.min(b_high) - a_low.max(b_low)).max(0.0)
    };
    let both = shared(0) * shared(1);
    if area(a) <= 0.0 || area(b) <= 0.0 { 0.0 } else { both / (area(a) + area(b) - both) }
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Candidate {
    score: f32,
    index: usize,
    /// How many of the kept boxes it has been compared with.
    compared: usize,
}

impl Eq for Candidate {}

impl Ord for Candidate {
    fn cmp(&self, other: &Self) -> Ordering {
        self.score.total_cmp(&other.score).then(other.index.cmp(&self.index))
    }
}

impl PartialOrd for Candidate {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

struct Rule {
    most: usize,
    overlap_threshold: f32,
    score_threshold: f32,
    /// If it is positive, an overlap lowers a box's score, and does not remove it.
    softness: f32,
}

impl Rule {
    /// The limit on boxes is input 2, and the thresholds follow input `before`, as far as the op
    /// has them.
    fn read(context: &Context, before: usize, overlap_threshold: f32) -> Result<Self> {
        let optional = |input: usize, what, default| match input < context.input_count() {
            true => values::scalar::<f32>(context, input, what),
            false => Ok(default),
        };
        let most = values::scalar::<i64>(context, 2, "max_output_size")?;
        let softness = optional(before + 3, "soft_nms_sigma", 0.0)?;
        ensure!(
            most >= 0 && softness >= 0.0,
            InvalidArgument,
            "max_output_size and soft_nms_sigma must not be negative"
        );
        Ok(Self {
            most: most as usize,
            overlap_threshold: optional(before + 1, "the overlap's threshold", overlap_threshold)?,
            score_threshold: optional(before + 2, "score_threshold", f32::MIN)?,
            softness,
        })
    }

    fn check_threshold(self) -> Result<Self> {
        let is_valid = (0.0..=1.0).contains(&self.overlap_threshold);
        ensure!(is_valid, InvalidArgument, "iou_threshold must be from 0 to 1");
        Ok(self)
    }

    fn select(
        &self,
        scores: impl Iterator<Item = f32>,
        overlap: impl Fn(usize, usize) -> f32,
    ) -> Vec<Candidate> {
        let candidates =
            scores.enumerate().map(|(index, score)| Candidate { score, index, compared: 0 });
        let mut queue =
            BinaryHeap::from_iter(candidates.filter(|it| it.score > self.score_threshold));
        let mut kept = Vec::<Candidate>::new();
        while kept.len() < self.most
            && let Some(next) = queue.pop()
        {
            let mut overlaps =
                kept[next.compared..].iter().rev().map(|it| overlap(next.index, it.index));
            if self.softness == 0.0 {
                let survives = !overlaps.any(|overlap| overlap > self.overlap_threshold);
                kept.extend(survives.then_some(next));
                continue;
            }
            let decay =
                |score: f32, overlap: f32| score * (-0.5 / self.softness * overlap * overlap).exp();
            let score = overlaps.fold(next.score, decay);
            if score == next.score {
                kept.push(next);
            } else if score > self.score_threshold {
                queue.push(Candidate { score, compared: kept.len(), ..next });
            }
        }
        kept
    }
}

fn suppress_boxes(context: &Context, threshold: f32, pads: bool) -> Result<Vec<Tensor>> {
    let [count] = args::dims(context.input(1), "the scores")?;
    args::expect_shape(context.input(0), "the boxes", &[count, 4])?;
    let edges = values::read::<f32>(context, context.input(0))?;
    let boxes = edges.as_chunks().0;
    let rule = Rule::read(context, 2, threshold)?.check_threshold()?;
    let mut kept = rule.select(values::read(context, context.input(1))?.into_iter(), |a, b| {
        overlap(boxes[a], boxes[b])
    });
    let valid = kept.len() as i32;
    if pads {
        values::check_room(context, rule.most, size_of::<Candidate>())?;
        kept.resize(rule.most, Candidate::default());
    }
    let mut outputs =
        vec![values::vector(context, &Vec::from_iter(kept.iter().map(|it| it.index as i32)))?];
    if context.output_count() == 3 {
        let scores = Vec::from_iter(kept.iter().map(|it| it.score));
        outputs.push(values::tensor_as(context, context.input(1).dtype(), [kept.len()], &scores)?);
    }
    outputs.push(valid.into());
    Ok(outputs)
}

/// Suppresses within each class of each image, and keeps the best of all classes.
fn combined(context: &Context, pads_per_class: bool, clips: bool) -> Result<[Tensor; 4]> {
    let [batch, count, classes] = args::dims(context.input(1), "the scores")?;
    let [_, _, forms, _] = args::dims(context.input(0), "the boxes")?;
    args::expect_shape(
        context.input(0),
        "the boxes",
        &[batch, count, if forms == 1 { 1 } else { classes }, 4],
    )?;
    let rule = Rule::read(context, 3, 0.0)?.check_threshold()?;
    let total = args::size(context.input(3), "max_total_size")?;
    ensure!(rule.most.min(total) > 0, InvalidArgument, "the limits on detections must be positive");
    let room = if pads_per_class { total.min(rule.most.saturating_mul(classes)) } else { total };
    let boxes = context.input(0).as_slice::<f32>()?.as_chunks::<4>().0;
    let scores = context.input(1).as_slice::<f32>()?;

    let mut best_boxes = values::zeros::<[f32; 4]>(context, &[batch, room])?;
    let mut best_scores = values::zeros::<f32>(context, &[batch, room])?;
    let mut best_classes = best_scores.clone();
    let mut valid = values::zeros::<i32>(context, &[batch])?;
    for image in (0..batch).filter(|_| !scores.is_empty()) {
        let edges =
            |index: usize, class: usize| boxes[(image * count + index) * forms + class % forms];
        let mut found = Vec::new();
        for class in 0..classes {
            let scores = (0..count).map(|index| scores[(image * count + index) * classes + class]);
            let kept = rule.select(scores, |a, b| overlap(edges(a, class), edges(b, class)));
            found.extend(kept.into_iter().map(|candidate| (candidate, class)));
        }
        found.sort_by(|(a, _), (b, _)| b.score.total_cmp(&a.score));
        valid[image] = found.len().min(room) as i32;
        for (place, (candidate, class)) in (image * room..).zip(found).take(room) {
            best_boxes[place] =
                edges(candidate.index, class).map(|it| if clips { it.clamp(0.0, 1.0) } else { it });
            best_scores[place] = candidate.score;
            best_classes[place] = class as f32;
        }
    }
    Ok([
        values::tensor(context, [batch, room, 4], best_boxes.as_flattened())?,
        values::tensor(context, [batch, room], &best_scores)?,
        values::tensor(context, [batch, room], &best_classes)?,
        values::vector(context, &valid)?,
    ])
}
