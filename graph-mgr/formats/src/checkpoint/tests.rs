use std::fs;

use proptest::prelude::*;
use rondel_status::{Code, bail};
use rondel_tensor::Tensor;

use super::*;
use crate::tests::{damage, damaged, tensors};

fn writer(tensor: impl Into<Tensor>) -> CheckpointWriter {
    let mut writer = CheckpointWriter::new();
    writer.add("w", tensor.into()).unwrap();
    writer
}

fn listing(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_save_that_stops_anywhere_leaves_the_old_or_the_new_checkpoint() {
    for (stop, expected) in [(1, 1), (2, 2), (3, 2), (4, 2)] {
        let folder = tempfile::tempdir().unwrap();
        let prefix = folder.path().join("model");
        writer(1).write(&prefix).unwrap();
        let mut stage = 0;
        let mut staged = || {
            stage += 1;
            if stage == stop { bail!(Aborted, "killed") } else { Ok(()) }
        };
        assert_eq!(writer(2).write_in_stages(&prefix, &mut staged).unwrap_err().code(), Code::Aborted);
        assert_eq!(Checkpoint::open(&prefix).unwrap().read("w").unwrap(), Tensor::scalar(expected));

        writer(3).write(&prefix).unwrap();
        assert_eq!(Checkpoint::open(&prefix).unwrap().read("w").unwrap(), Tensor::scalar(3));
        assert_eq!(listing(folder.path()), ["model.data-00000-of-00001", "model.index"]);
    }
}

#[test]
fn a_failed_save_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("model");
    writer(1).write(&prefix).unwrap();
    assert!(writer(Tensor::variant(0)).write(&prefix).unwrap_err().message().contains("the tensor 'w'"));
    assert_eq!(listing(folder.path()).len(), 2);
    assert_eq!(
        Checkpoint::open(Checkpoint::locate(index_path(&prefix))).unwrap().read("w").unwrap(),
        Tensor::scalar(1)
    );
}

#[test]
fn slices_merge_and_are_cut_anew() {
    let folder = tempfile::tempdir().unwrap();
    let mut merged = CheckpointWriter::new();
    for (name, slice, values) in [("a", "2 4 -:0,2", [0, 1, 4, 5]), ("b", "2 4 -:2,2", [2, 3, 6, 7])] {
        let mut part = CheckpointWriter::new();
        part.add_slice("w", &slice.parse().unwrap(), Tensor::from_slice([2, 2], &values).unwrap()).unwrap();
        part.write(folder.path().join(name)).unwrap();
        let part = Checkpoint::open(folder.path().join(name)).unwrap();
        assert_eq!(part.read("w").unwrap_err().code(), Code::DataLoss);
        merged.merge(part).unwrap();
    }
    merged.write(folder.path().join("all")).unwrap();
    let all = Checkpoint::open(folder.path().join("all")).unwrap();
    assert_eq!(all.read("w").unwrap(), Tensor::from_slice([2, 4], &[0, 1, 2, 3, 4, 5, 6, 7]).unwrap());
    let middle = all.read_slice("w", &"2 4 1,1:1,2".parse().unwrap()).unwrap();
    assert_eq!(middle, Tensor::from_slice([1, 2], &[5, 6]).unwrap());
    assert_eq!(all.tensors().count(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(40))]

    #[test]
    fn damage_is_found_or_harmless(tensors in prop::collection::vec(tensors(), 1..600), edits in damage(), index: bool) {
        let folder = tempfile::tempdir()?;
        let prefix = folder.path().join("model");
        let mut writer = CheckpointWriter::new();
        writer.add("padding", Tensor::scalar(0))?;
        tensors.iter().enumerate().try_for_each(|(at, tensor)| writer.add(&format!("t/{at}"), tensor.clone()))?;
        writer.write(&prefix)?;
        let read_all = || -> Result<Vec<Tensor>> {
            let checkpoint = Checkpoint::open(&prefix)?;
            (0..tensors.len()).map(|at| checkpoint.read(&format!("t/{at}"))).collect()
        };
        prop_assert_eq!(&read_all()?, &tensors);

        let file = if index { index_path(&prefix) } else { shard_path(&prefix, 0, 1) };
        fs::write(&file, damaged(fs::read(&file)?, &edits))?;
        prop_assert!(read_all().ok().is_none_or(|read| read == tensors));
    }
}

proptest! {
    /// Behind valid checksums, as a hostile file would have them.
    #[test]
    fn a_wrong_entry_gives_an_error_or_the_shape_that_it_declares(edits in damage(), sliced: bool) {
        let folder = tempfile::tempdir()?;
        let prefix = folder.path().join("model");
        let slices = if sliced { vec!["2 3 0,1:-".parse()?] } else { Vec::new() };
        let entry = Entry { size: 24, slices, masked_crc: mask(crc32c::crc32c(&[0; 24])), ..Entry::new(DType::F32, [2, 3].into()) };
        fs::write(index_path(&prefix), table::write(&[(b"", vec![8, 1]), (b"w", damaged(entry.encode(), &edits))]))?;
        fs::write(shard_path(&prefix, 0, 1), [0; 24])?;
        if let Ok((tensor, checkpoint)) = Checkpoint::open(&prefix).and_then(|it| Ok((it.read("w")?, it))) {
            prop_assert_eq!(checkpoint.tensors().next(), Some(("w", tensor.dtype(), tensor.shape())));
        }
    }
}
