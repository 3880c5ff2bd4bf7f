use std::any::{Any, type_name};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use rondel_status::{Result, status};
use rondel_sync::Mutex;

/// State that kernels find by name.
pub trait Resource: Any + Send + Sync {
    /// Returns to the state that it was created in. Kernels keep their handles, so clearing cannot
    /// replace it.
    fn reset(&self) {}
}

/// Resources by container and name. A device has one set, which outlives steps, and each step has
/// its own.
#[derive(Default)]
pub struct Resources(Mutex<BTreeMap<(String, String), Arc<dyn Resource>>>);

impl Resources {
    /// The resource of this name, or else a new one from `create`. If callers race, all get the
    /// same one.
    pub fn get_or_create<T: Resource>(
        &self,
        container: &str,
        name: &str,
        create: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        if let Some(found) = self.get(container, name)? {
            return Ok(found);
        }
        let ours: Arc<dyn Resource> = Arc::new(create()?);
        let winner = self
            .0
            .lock()
            .entry((container.into(), name.into()))
            .or_insert_with(|| ours.clone())
            .clone();
        downcast(winner, name)
    }

    /// The resource of this name. It fails if that is not a `T`.
    pub fn get<T: Resource>(&self, container: &str, name: &str) -> Result<Option<Arc<T>>> {
        let found = self.0.lock().get(&(container.into(), name.into())).cloned();
        found.map(|resource| downcast(resource, name)).transpose()
    }

    /// Every `T`, in the order of containers and names.
    pub fn all<T: Resource>(&self) -> Vec<Arc<T>> {
        self.0
            .lock()
            .values()
            .filter_map(|resource| (resource.clone() as Arc<dyn Any + Send + Sync>).downcast().ok())
            .collect()
    }

    /// Forgets a resource. Returns whether there was one.
    pub fn remove(&self, container: &str, name: &str) -> bool {
        let removed = self.0.lock().remove(&(container.into(), name.into()));
        removed.is_some()
    }

    /// Drops the resources of a container, and resets those that are still in use.
    pub fn clear(&self, container: &str) {
        let mut table = self.0.lock();
        let _unused: Vec<_> = table
            .extract_if(.., |key, held| key.0 == container && Arc::strong_count(held) == 1)
            .collect();
        let used: Vec<_> = table
            .iter()
            .filter(|(key, _)| key.0 == container)
            .map(|(_, held)| held.clone())
            .collect();
        drop(table);
        for resource in &used {
            resource.reset();
        }
    }
}

fn downcast<T: Resource>(resource: Arc<dyn Any + Send + Sync>, name: &str) -> Result<Arc<T>> {
    resource.downcast().map_err(|_| {
        status!(InvalidArgument, "the resource '{name}' is not a {}", type_name::<T>())
    })
}

impl fmt::Debug for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resources")
            .field("names", &Vec::from_iter(self.0.lock().keys().cloned()))
            .finish_non_exhaustive()
    }
}
