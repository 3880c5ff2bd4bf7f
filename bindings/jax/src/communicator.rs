//! Communicators. XLA makes one for each set of devices that has a collective, always from the world.

use parking_lot::Mutex;
use rondel_collectives::Group;
use rondel_status::{Result, ensure, status};

type Check = Box<dyn FnOnce() -> Result<()> + Send>;

struct World {
    group: Group,
    /// What must hold before the first split.
    check: Option<Check>,
    verdict: Result<()>,
}

static WORLD: Mutex<Option<World>> = Mutex::new(None);

pub fn set_world(group: Group, check: Check) {
    *WORLD.lock() = Some(World { group, check: Some(check), verdict: Ok(()) });
}

/// Leaves the job, unless a call is under way, which an exit must not wait for.
pub fn leave_world() {
    drop(WORLD.try_lock().and_then(|mut world| world.take()));
}

/// The world's rank and size.
pub fn position_in_world() -> Result<[usize; 2]> {
    with_world(|world| Ok([world.group.rank(), world.group.size()]))
}

fn with_world<T>(work: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
    let absent = || status!(FailedPrecondition, "rondel.jax.install() has not been called");
    work(WORLD.lock().as_mut().ok_or_else(absent)?)
}

/// XLA ignores the error of a split. So a communicator exists either way, and its calls then fail.
pub struct Communicator {
    /// XLA's threads take turns on it.
    group: Result<Mutex<Group>>,
    pub rank: usize,
    pub size: usize,
}

impl Communicator {
    /// All ranks of the world call this. Those of one `colour` are ordered by `key`.
    pub fn split(colour: i32, key: i32) -> Self {
        match with_world(|world| split(world, colour, key)) {
            Ok(group) => Self { rank: group.rank(), size: group.size(), group: Ok(group.into()) },
            // With no peer, XLA would make no call for some collectives, and so see no error.
            Err(error) => Self { rank: 0, size: 2, group: Err(error) },
        }
    }

    pub fn run<T>(&self, call: impl FnOnce(&mut Group) -> Result<T>) -> Result<T> {
        call(&mut self.group.as_ref().map_err(Clone::clone)?.lock())
    }
}

fn split(world: &mut World, colour: i32, key: i32) -> Result<Group> {
    if let Some(check) = world.check.take() {
        world.verdict = check();
    }
    world.verdict.clone()?;

    let group = &mut world.group;
    let mut claims = vec![[0; 2]; group.size()];
    group.all_gather(&[colour, key], claims.as_flattened_mut()).map_err(|error| {
        error.context("forming a communicator, in which every process must take part")
    })?;
    let mut members = Vec::from_iter((0..claims.len()).filter(|&rank| claims[rank][0] == colour));
    members.sort_by_key(|&rank| claims[rank][1]);

    // XLA's key is a device's place in its set, so anything else means that sets have been mixed up.
    ensure!(
        members.iter().zip(0..).all(|(&rank, place)| claims[rank][1] == place),
        FailedPrecondition,
        "the processes reached collectives on different sets of devices in different orders"
    );
    group.subgroup(&members)
}
