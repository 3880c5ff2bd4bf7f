//! Loads and runs conformance cases whose graphs are slightly wrong. Each must end in a result or
//! an ordinary error, soon, and within bounded memory.
//!
//! A file is taken as a tree of fields, binary or text, so that a mutant gets past the parser. The
//! strongest mutation replaces a field by one of its *kin* from the same file: another op, input,
//! device, attribute, type or function.

use std::fs;
use std::path::Path;
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::Index;
use rondel_graph_mgr::{Client, Runtime, Session};
use rondel_status::{Code, Result};
use rondel_tests::{Case, cases, cases_below, deployed};

/// A mutant's loop may be endless, so its steps are stopped after this.
const STEP_TIME: Duration = Duration::from_millis(300);
const HANG: Duration = Duration::from_secs(120);
/// The constants that a file may declare without storing them, and the memory of the devices.
const MAX_BYTES: isize = 3 << 29;
const DEVICE_BYTES: usize = 16 << 20;

const EXTREMES: [i64; 14] =
    [0, 1, 2, 3, 7, 9, 20, -1, -2, 1 << 16, i32::MAX as i64, i32::MIN as i64, 1 << 40, i64::MIN];

#[derive(Clone, Debug)]
enum Edit {
    Remove,
    Repeat,
    /// Takes the value of a field that is reached by the same field numbers.
    Replace(Index),
    /// Sets a number, overwrites a part of some bytes, or changes a name.
    Change(i64, Index),
}

fn edits() -> impl Strategy<Value = Vec<(Index, Edit)>> {
    let edit = prop_oneof![
        1 => Just(Edit::Remove),
        1 => Just(Edit::Repeat),
        4 => any::<Index>().prop_map(Edit::Replace),
        3 => (prop::sample::select(&EXTREMES), any::<Index>()).prop_map(|(value, at)| Edit::Change(value, at)),
    ];
    prop::collection::vec((any::<Index>(), edit), 1..5)
}

#[derive(Clone)]
struct Field {
    key: u64,
    value: Value,
}

#[derive(Clone)]
enum Value {
    Varint(u64),
    /// Without a length if the key says that it is fixed.
    Bytes(Vec<u8>),
    Message(Vec<Field>),
}

fn read_varint(bytes: &mut &[u8]) -> Option<u64> {
    let len = bytes.iter().take(10).position(|&byte| byte < 0x80)? + 1;
    Some(
        bytes
            .split_off(..len)?
            .iter()
            .rev()
            .fold(0, |value, &byte| value << 7 | u64::from(byte & 0x7f)),
    )
}

fn write_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Without a schema, bytes count as a message if they parse as one and are not a name.
fn parse(mut bytes: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = read_varint(&mut bytes).filter(|key| (8..256).contains(key))?;
        let value = match key & 7 {
            0 => Value::Varint(read_varint(&mut bytes)?),
            1 | 5 => Value::Bytes(bytes.split_off(..if key & 7 == 1 { 8 } else { 4 })?.into()),
            2 => {
                let len = read_varint(&mut bytes)?;
                let inner = bytes.split_off(..len as usize)?;
                let message =
                    if inner.iter().all(u8::is_ascii_graphic) { None } else { parse(inner) };
                message.map_or_else(|| Value::Bytes(inner.into()), Value::Message)
            }
            _ => return None,
        };
        fields.push(Field { key, value });
    }
    Some(fields)
}

fn encode(fields: &[Field]) -> Vec<u8> {
    let mut out = Vec::new();
    for Field { key, value } in fields {
        write_varint(&mut out, *key);
        let bytes = match value {
            Value::Varint(number) => {
                write_varint(&mut out, *number);
                continue;
            }
            Value::Bytes(bytes) => bytes,
            Value::Message(fields) => &encode(fields),
        };
        if key & 7 == 2 {
            write_varint(&mut out, bytes.len() as u64);
        }
        out.extend(bytes);
    }
    out
}

/// Adds the way to each field, as positions, with a hash of the keys along that way.
fn list_ways(fields: &[Field], way: &[usize], kind: u64, ways: &mut Vec<(Vec<usize>, u64)>) {
    for (at, field) in fields.iter().enumerate() {
        let way = [way, &[at]].concat();
        let kind = kind.wrapping_mul(257).wrapping_add(field.key);
        if let Value::Message(inner) = &field.value {
            list_ways(inner, &way, kind, ways);
        }
        ways.push((way, kind));
    }
}

/// The message that a way ends in, and the position in it.
fn follow<'a>(fields: &'a mut Vec<Field>, way: &[usize]) -> (&'a mut Vec<Field>, usize) {
    if let [last] = way {
        return (fields, *last);
    }
    let Value::Message(inner) = &mut fields[way[0]].value else {
        unreachable!("a way leads through messages")
    };
    follow(inner, &way[1..])
}

fn mutate_binary(bytes: &[u8], edits: &[(Index, Edit)]) -> Vec<u8> {
    let mut root = parse(bytes).expect("a valid file");
    for (pick, edit) in edits {
        let mut ways = Vec::new();
        list_ways(&root, &[], 0, &mut ways);
        let Some((way, kind)) = ways.get(pick.index(ways.len().max(1))) else { break };
        let kin = Vec::from_iter(ways.iter().filter(|other| other.1 == *kind));
        let (fields, at) = follow(
            &mut root,
            if let Edit::Replace(other) = edit { &other.get(&kin).0 } else { way },
        );
        let source = fields[at].clone();
        let (fields, at) = follow(&mut root, way);
        match (edit, &mut fields[at].value) {
            (Edit::Remove, _) => drop(fields.remove(at)),
            (Edit::Repeat, _) => fields.insert(at, source),
            (Edit::Replace(_), value) => *value = source.value,
            (Edit::Change(number, _), Value::Varint(value)) => *value = *number as u64,
            (Edit::Change(..), Value::Message(inner)) => inner.reverse(),
            (Edit::Change(number, _), Value::Bytes(name))
                if name.iter().all(u8::is_ascii_graphic) =>
            {
                *name = renamed(&String::from_utf8_lossy(name), *number).into();
            }
            (Edit::Change(number, at), Value::Bytes(bytes)) => {
                let start = at.index(bytes.len()) / 4 * 4;
                let width = if i32::try_from(*number).is_ok() { 4 } else { 8 };
                for (byte, new) in bytes[start..].iter_mut().zip(&number.to_le_bytes()[..width]) {
                    *byte = *new;
                }
            }
        }
    }
    encode(&root)
}

/// A control input in place of a tensor or the reverse, or another output or device.
fn renamed(name: &str, number: i64) -> String {
    match (number, name.strip_prefix('^')) {
        (..0, Some(node)) => node.into(),
        (..0, None) => format!("^{name}"),
        _ => format!("{}:{number}", name.rsplit_once(':').map_or(name, |(stem, _)| stem)),
    }
}

/// TensorFlow prints a field on each line, so lines with the same start are kin.
fn mutate_text(text: &str, edits: &[(Index, Edit)]) -> Vec<u8> {
    let mut lines = Vec::from_iter(text.lines().map(String::from));
    for (pick, edit) in edits {
        let fields = Vec::from_iter(
            (0..lines.len()).filter_map(|at| Some((at, lines[at].split_once(": ")?))),
        );
        let Some(&(at, (key, value))) = fields.get(pick.index(fields.len().max(1))) else { break };
        let kin = Vec::from_iter(fields.iter().filter(|(_, other)| other.0 == key));
        lines[at] = match edit {
            Edit::Remove => String::new(),
            Edit::Repeat => format!("{key}: {value} {key}: {value}"),
            Edit::Replace(other) => lines[other.get(&kin).0].clone(),
            Edit::Change(number, _) if value.starts_with('"') => {
                format!("{key}: \"{}\"", renamed(value.trim_matches('"'), *number))
            }
            Edit::Change(number, _) => format!("{key}: {number}"),
        };
    }
    lines.join("\n").into()
}

/// Copies a case, and mutates its graph on the way.
fn copy_mutated(from: &Path, to: &Path, edits: &[(Index, Edit)]) -> std::io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let (from, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        match name.to_str().unwrap_or_default() {
            _ if from.is_dir() => copy_mutated(&from, &to.join(&name), edits),
            "graph.pb" | "saved_model.pb" => {
                fs::write(to.join(&name), mutate_binary(&fs::read(from)?, edits))
            }
            "graph.pbtxt" => {
                fs::write(to.join(&name), mutate_text(&fs::read_to_string(from)?, edits))
            }
            "expected.npz" => Ok(()),
            _ => fs::copy(from, to.join(&name)).map(drop),
        }?;
    }
    Ok(())
}

/// What is wrong with the way that a case ends, if anything.
fn fault(case: Case, optimize: bool) -> Option<String> {
    let (report, outcome) = mpsc::channel();
    std::thread::spawn(move || {
        // With one thread, this one allocates for the whole step.
        let run = || -> Result<_> {
            let client = Client::builder()
                .cpus(case.cpus())
                .threads(1)
                .memory_limit(DEVICE_BYTES)
                .build()?;
            case.run_for(
                Session::builder().runtime(Runtime::builder(client).build()?).optimize(optimize),
                2,
                STEP_TIME,
            )
        };
        report.send((run().err(), crate::memory::peak_of_this_thread()))
    });
    match outcome.recv_timeout(HANG) {
        Err(mpsc::RecvTimeoutError::Timeout) => Some("it hangs".into()),
        Err(mpsc::RecvTimeoutError::Disconnected) => Some("it panics".into()),
        Ok((_, peak @ MAX_BYTES..)) => Some(format!("it allocates {peak} bytes")),
        Ok((error, _)) => {
            error.filter(|error| error.code() == Code::Internal).map(|error| error.to_string())
        }
    }
}

static CASES: LazyLock<Vec<Case>> =
    LazyLock::new(|| cases().into_iter().chain(deployed()).collect());

fn survives(
    cases: &[&Case],
    pick: Index,
    edits: &[(Index, Edit)],
    optimize: bool,
) -> Result<(), TestCaseError> {
    let Some(case) = cases.get(pick.index(cases.len().max(1))) else { return Ok(()) };
    let folder = tempfile::tempdir()?;
    copy_mutated(&case.folder, folder.path(), edits)?;
    let Some(fault) = fault(cases_below(folder.path()).remove(0), optimize) else { return Ok(()) };
    Err(TestCaseError::fail(format!(
        "a mutant of {}, kept in {}: {fault}",
        case.name(),
        folder.keep().display()
    )))
}

fn holding(file: &str) -> Vec<&'static Case> {
    CASES.iter().filter(|case| case.folder.join(file).exists()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..ProptestConfig::with_cases(100) })]

    #[test]
    fn binary_graphs(pick: Index, edits in edits(), optimize: bool) {
        survives(&holding("graph.pb"), pick, &edits, optimize)?;
    }

    #[test]
    fn text_graphs(pick: Index, edits in edits(), optimize: bool) {
        survives(&holding("graph.pbtxt"), pick, &edits, optimize)?;
    }
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..ProptestConfig::with_cases(20) })]

    #[test]
    fn saved_models(pick: Index, edits in edits(), optimize: bool) {
        survives(&holding("model/saved_model.pb"), pick, &edits, optimize)?;
    }
}
