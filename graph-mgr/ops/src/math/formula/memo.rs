//! The last result of a formula that takes only variables and constants, such as a batch
//! normalisation's factors. It serves until a variable is assigned.

use rondel_sync::Mutex;

use crate::support::is_same;
use crate::support::prelude::*;

/// Holding an input makes the next update of its variable copy it, so only small ones are held,
/// and none any more after this many steps in a row have changed one.
const MAX_ELEMENTS: usize = 1 << 14;
const MAX_MISSES: usize = 3;

#[derive(Default)]
struct State {
    /// The inputs, which cannot change while they are held, and the output.
    last: Option<(Vec<Tensor>, Tensor)>,
    misses: usize,
}

#[derive(Default)]
pub(super) struct Memo(Mutex<State>);

impl Memo {
    pub fn get_or_compute(
        &self,
        context: &mut Context,
        compute: impl FnOnce(&mut Context) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let mut guard = self.0.lock();
        let State { last, misses } = &mut *guard;
        if let Some((inputs, output)) = last
            && inputs.iter().zip(context.inputs()).all(|(held, given)| is_same(held, given))
        {
            *misses = 0;
            return Ok(output.clone());
        }
        *last = None;
        *misses = misses.saturating_add(1);
        let pays = *misses <= MAX_MISSES && context.inputs().all(|it| it.len() <= MAX_ELEMENTS);
        drop(guard);

        let inputs = pays.then(|| context.inputs().cloned().collect());
        let output = compute(context)?;
        if let Some(inputs) = inputs.filter(|_| output.len() <= MAX_ELEMENTS) {
            self.0.lock().last = Some((inputs, output.clone()));
        }
        Ok(output)
    }
}
