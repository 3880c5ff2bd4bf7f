//! The file `checkpoint`, in which TensorFlow notes the latest checkpoint of a folder.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use rondel_status::Result;

use crate::schema::checkpoint_state as field;
use crate::wire::{self, Number, Value, Writer};
use crate::{limits, text};

pub(super) const FILE_NAME: &str = "checkpoint";

/// `CheckpointState`. Its paths are absolute, or relative to the folder.
#[derive(Debug, Default)]
pub(super) struct CheckpointState {
    latest: PathBuf,
    /// The checkpoints that TensorFlow's manager keeps, oldest first.
    kept: Vec<PathBuf>,
    /// When each of those was written, in seconds since 1970. Older writers leave it empty.
    timestamps: Vec<f64>,
    last_preserved_timestamp: Option<f64>,
}

impl CheckpointState {
    /// The state of a folder, if it has a file of that name and kind.
    pub fn read(folder: &Path) -> Option<Self> {
        let path = folder.join(FILE_NAME);
        if !path.is_file() {
            return None;
        }
        let state = limits::read_file(&path).and_then(|text| Self::parse(&text)).ok()?;
        state.latest.file_name().is_some().then_some(state)
    }

    fn parse(text: &[u8]) -> Result<Self> {
        let mut state = Self::default();
        let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
        let message = text::to_wire(text, &field::SCHEMA)?;
        for found in wire::fields(&message) {
            match found? {
                (field::MODEL_CHECKPOINT_PATH, Value::Bytes(bytes)) => state.latest = path(bytes),
                (field::ALL_MODEL_CHECKPOINT_PATHS, Value::Bytes(bytes)) => {
                    state.kept.push(path(bytes));
                }
                (field::ALL_MODEL_CHECKPOINT_TIMESTAMPS, Value::Fixed64(bits)) => {
                    state.timestamps.push(f64::from_bits(bits));
                }
                (field::LAST_PRESERVED_TIMESTAMP, Value::Fixed64(bits)) => {
                    state.last_preserved_timestamp = Some(f64::from_bits(bits));
                }
                _ => {}
            }
        }
        Ok(state)
    }

    /// The prefix of the latest checkpoint. Only the last part of the noted path counts, since the
    /// folder may have been moved.
    pub fn latest_in(&self, folder: &Path) -> PathBuf {
        folder.join(self.latest.file_name().unwrap_or_default())
    }

    /// Makes the checkpoint with this name the latest.
    pub fn set_latest(&mut self, name: &OsStr) {
        let has_timestamps = !self.kept.is_empty() && self.timestamps.len() == self.kept.len();
        if let Some(position) = self.kept.iter().position(|path| path.file_name() == Some(name)) {
            self.kept.remove(position);
            if has_timestamps {
                self.timestamps.remove(position);
            }
        }
        self.latest = name.into();
        self.kept.push(name.into());
        if has_timestamps {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            self.timestamps.push(now.as_secs_f64());
        }
    }

    pub fn to_text(&self) -> Result<String> {
        let mut out = Writer::default();
        out.bytes(field::MODEL_CHECKPOINT_PATH, self.latest.as_os_str().as_bytes());
        for path in &self.kept {
            out.bytes(field::ALL_MODEL_CHECKPOINT_PATHS, path.as_os_str().as_bytes());
        }
        for time in &self.timestamps {
            out.number(field::ALL_MODEL_CHECKPOINT_TIMESTAMPS, Number::Fixed64, time.to_bits());
        }
        if let Some(time) = self.last_preserved_timestamp {
            out.number(field::LAST_PRESERVED_TIMESTAMP, Number::Fixed64, time.to_bits());
        }
        text::from_wire(&out.finish(), &field::SCHEMA)
    }
}
