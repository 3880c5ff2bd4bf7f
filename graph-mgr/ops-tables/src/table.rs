//! The table itself. Any number of steps look keys up at once, and a writer excludes them.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use indexmap::IndexSet;
use rondel_device::Resource;
use rondel_ops::support::prelude::*;

use crate::buckets::Buckets;
use crate::column::Column;

/// The keys that are worth a task of their own.
const GRAIN: usize = 1 << 11;

pub enum Kind {
    /// It is filled once.
    Static,
    Mutable,
    /// A mutable one that is exported with its empty buckets.
    Dense(Buckets),
}

/// The type and the shape of one key or value.
pub struct Part {
    pub dtype: DType,
    pub shape: Shape,
}

pub struct Table {
    name: String,
    kind: Kind,
    pub key: Part,
    pub value: Part,
    /// `None` until a static table is filled.
    entries: RwLock<Option<Entries>>,
}

/// An entry has the same position in all three.
struct Entries {
    identities: IndexSet<Box<[u8]>, foldhash::fast::RandomState>,
    keys: Column<'static>,
    values: Column<'static>,
}

impl Entries {
    fn insert(&mut self, keys: &Column, values: &Column, row: usize) {
        let (position, is_new) = self.identities.insert_full(keys.identity(row).into());
        self.values.push(values, row);
        if is_new {
            self.keys.push(keys, row);
        } else {
            self.values.swap_remove(position);
        }
    }
}

impl Part {
    fn empty(&self) -> Column<'static> {
        Column::empty(self.dtype, self.shape.elements())
    }

    fn rows<'a>(&self, tensor: &'a Tensor) -> Result<Column<'a>> {
        Column::of(tensor, self.shape.elements())
    }
}

impl Table {
    pub fn new(name: &str, kind: Kind, key: Part, value: Part) -> Self {
        let table = Self { name: name.into(), kind, key, value, entries: RwLock::default() };
        table.reset();
        table
    }

    pub fn check_types(&self, [key, value]: [DType; 2]) -> Result<()> {
        ensure!(
            [key, value] == [self.key.dtype, self.value.dtype],
            InvalidArgument,
            "the table '{}' maps {} to {}, not {key} to {value}",
            self.name,
            self.key.dtype,
            self.value.dtype
        );
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.read().as_ref().map_or(0, |entries| entries.identities.len())
    }

    pub fn is_filled(&self) -> bool {
        self.read().is_some()
    }

    /// `default` is one value, or one for each key.
    pub fn find(&self, context: &Context, keys: &Tensor, default: &Tensor) -> Result<Tensor> {
        self.check_types([keys.dtype(), default.dtype()])?;
        let (count, shape) = self.values_for(keys)?;
        let is_shared = *default.shape() == self.value.shape;
        if !is_shared {
            args::expect_shape(default, "the default", &shape)?;
        }
        values::check_room(context, shape.elements(), self.value.dtype.size().unwrap_or(16))?;
        let keys = self.usable(keys, count)?;
        let defaults = self.value.rows(default)?;
        let entries = self.read();
        let entries = entries.as_ref().ok_or_else(|| self.unfilled())?;
        let mut positions = context.allocate(DType::I64, [count])?;
        let positions = positions.as_mut_slice::<i64>()?;
        context.pool().for_each_chunk(positions, GRAIN, |start, positions| {
            for (position, row) in positions.iter_mut().zip(start..) {
                let known = entries.identities.get_index_of(&*keys.identity(row));
                *position = known.map_or(-1, |known| known as i64);
            }
        });
        let mut found = self.value.empty();
        for (row, &position) in positions.iter().enumerate() {
            match usize::try_from(position) {
                Ok(position) => found.push(&entries.values, position),
                Err(_) => found.push(&defaults, if is_shared { 0 } else { row }),
            }
        }
        found.into_tensor(context, self.value.dtype, shape)
    }

    pub fn insert(&self, keys: &Tensor, values: &Tensor) -> Result<()> {
        self.check_types([keys.dtype(), values.dtype()])?;
        let (count, shape) = self.values_for(keys)?;
        args::expect_shape(values, "the values", &shape)?;
        let keys = self.usable(keys, count)?;
        let values = self.value.rows(values)?;
        self.change(|entries| (0..count).for_each(|row| entries.insert(&keys, &values, row)))
    }

    pub fn remove(&self, keys: &Tensor) -> Result<()> {
        self.check_types([keys.dtype(), self.value.dtype])?;
        let (count, _) = self.values_for(keys)?;
        let keys = self.usable(keys, count)?;
        self.change(|entries| {
            for row in 0..count {
                if let Some((position, _)) =
                    entries.identities.swap_remove_full(&*keys.identity(row))
                {
                    entries.keys.swap_remove(position);
                    entries.values.swap_remove(position);
                }
            }
        })
    }

    /// Replaces all entries. A static table that is filled already accepts only as many again.
    pub fn import(&self, keys: &Tensor, values: &Tensor) -> Result<()> {
        self.check_types([keys.dtype(), values.dtype()])?;
        let count = keys.len() / self.key.shape.elements();
        ensure!(
            keys.len() == count * self.key.shape.elements()
                && Some(values.len()) == count.checked_mul(self.value.shape.elements()),
            InvalidArgument,
            "keys of the shape {} do not go with values of the shape {}",
            keys.shape(),
            values.shape()
        );
        let key_rows = self.key.rows(keys)?;
        let value_rows = self.value.rows(values)?;
        let mut new = self.no_entries();
        for row in (0..count).filter(|&row| !self.is_reserved(&key_rows, row)) {
            if matches!(self.kind, Kind::Static)
                && let Some(earlier) = new.identities.get_index_of(&*key_rows.identity(row))
                && new.values.identity(earlier) != value_rows.identity(row)
            {
                bail!(FailedPrecondition, "the key {:#} has two values", keys.view(row, [])?);
            }
            new.insert(&key_rows, &value_rows, row);
        }
        let mut entries = self.write();
        match (&self.kind, &*entries) {
            (Kind::Static, Some(old)) => ensure!(
                old.identities.len() == new.identities.len(),
                FailedPrecondition,
                "the table '{}' has been filled with other entries",
                self.name
            ),
            _ => *entries = Some(new),
        }
        Ok(())
    }

    pub fn export(&self, context: &Context) -> Result<[Tensor; 2]> {
        let entries = self.read();
        let entries = entries.as_ref().ok_or_else(|| self.unfilled())?;
        let whole = |column: &Column, part: &Part| {
            let shape = args::joined(&[&[entries.identities.len()], &part.shape])?;
            column.clone().into_tensor(context, part.dtype, shape)
        };
        let keys = whole(&entries.keys, &self.key)?;
        let values = whole(&entries.values, &self.value)?;
        match &self.kind {
            Kind::Dense(buckets) => buckets.lay_out(context, &keys, &values),
            _ => Ok([keys, values]),
        }
    }

    /// The number of keys in a tensor, and the shape of their values.
    fn values_for(&self, keys: &Tensor) -> Result<(usize, Shape)> {
        let Some(batch) = keys.dims().strip_suffix(&self.key.shape[..]) else {
            bail!(
                InvalidArgument,
                "the keys' shape {} must end in {}",
                keys.shape(),
                self.key.shape
            )
        };
        Ok((batch.iter().product(), args::joined(&[batch, &self.value.shape])?))
    }

    fn usable<'a>(&self, keys: &'a Tensor, count: usize) -> Result<Column<'a>> {
        let keys = self.key.rows(keys)?;
        ensure!(
            !(0..count).any(|row| self.is_reserved(&keys, row)),
            InvalidArgument,
            "a dense table's empty_key and deleted_key cannot be used as keys"
        );
        Ok(keys)
    }

    fn is_reserved(&self, keys: &Column, row: usize) -> bool {
        matches!(&self.kind, Kind::Dense(buckets) if buckets.reserves(&keys.identity(row)))
    }

    fn change(&self, change: impl FnOnce(&mut Entries)) -> Result<()> {
        let is_mutable = !matches!(self.kind, Kind::Static);
        ensure!(is_mutable, Unimplemented, "the static table '{}' cannot be changed", self.name);
        change(self.write().get_or_insert_with(|| self.no_entries()));
        Ok(())
    }

    fn no_entries(&self) -> Entries {
        Entries {
            identities: IndexSet::default(),
            keys: self.key.empty(),
            values: self.value.empty(),
        }
    }

    fn unfilled(&self) -> Status {
        status!(
            FailedPrecondition,
            "the table '{}' is not initialized; run its initialiser first",
            self.name
        )
    }

    fn read(&self) -> RwLockReadGuard<'_, Option<Entries>> {
        self.entries.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Option<Entries>> {
        self.entries.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Resource for Table {
    fn reset(&self) {
        *self.write() = (!matches!(self.kind, Kind::Static)).then(|| self.no_entries());
    }
}
