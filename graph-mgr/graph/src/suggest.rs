/// `"; did you mean 'x'?"` for the candidate nearest to a wrong name, or nothing if none is near.
///
/// A candidate is near if about a third of its letters or fewer differ, or if it is the name within
/// a scope.
pub fn did_you_mean<'a>(wrong: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    const MAX_LEN: usize = 256; // The distance is quadratic.
    let lower = wrong.trim().to_lowercase();
    let allowed = (lower.len() / 3).clamp(1, 8);
    let distance = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        let comparable = lower.len() <= MAX_LEN && candidate.len().abs_diff(lower.len()) <= allowed;
        let typo = comparable
            .then(|| strsim::osa_distance(&lower, &candidate))
            .filter(|&distance| distance <= allowed);
        typo.or(candidate
            .strip_suffix(&lower)
            .is_some_and(|scope| scope.ends_with('/'))
            .then_some(allowed + 1))
    };
    let nearest = candidates
        .into_iter()
        .filter_map(|candidate| Some((distance(candidate)?, candidate)))
        .min();
    nearest.map_or_else(String::new, |(_, candidate)| format!("; did you mean '{candidate}'?"))
}
