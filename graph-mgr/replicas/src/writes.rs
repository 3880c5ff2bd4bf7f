//! The ops that change variables and tables.

use rondel_graph::Node;
use rondel_tensor::DType;

/// How a node changes the variable or the table behind its first input. Fields are positions among
/// its inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Write {
    /// It replaces the value.
    Assign,
    /// It changes the value, or a slice of it.
    Update,
    /// An optimiser's rule, for a dense gradient or for some rows of one.
    Apply { gradient: usize, indices: Option<usize> },
    /// It changes the rows that `indices` picks.
    Scatter { indices: usize, updates: usize },
    /// It advances a random generator.
    Skip,
    /// It inserts or removes some keys of a table.
    Entries,
    /// It replaces all entries of a table.
    Import,
}

impl Write {
    pub fn of(node: &Node) -> Option<Self> {
        if node.inputs.is_empty() || !is_variable_input(node, 0) {
            return None;
        }
        let position = |names: &[&str]| {
            node.signature().inputs.iter().position(|input| names.contains(&&*input.name))
        };
        let op = node.op().strip_prefix("Resource").unwrap_or(node.op());
        Some(match op {
            "Assign" | "AssignVariableOp" => Self::Assign,
            "StridedSliceAssign" | "CountUpTo" => Self::Update,
            "RngReadAndSkip" | "RngSkip" => Self::Skip,
            "LookupTableInsert" | "LookupTableInsertV2" | "LookupTableRemoveV2" => Self::Entries,
            _ if op.starts_with("LookupTableImport") || op.starts_with("InitializeTable") => {
                Self::Import
            }
            _ if op.starts_with("Assign") => Self::Update,
            _ if op.starts_with("Apply") || op.starts_with("SparseApply") => Self::Apply {
                gradient: position(&["grad", "delta"])?,
                indices: position(&["indices"]),
            },
            _ if op.starts_with("Scatter") => {
                Self::Scatter { indices: position(&["indices"])?, updates: position(&["updates"])? }
            }
            _ => return None,
        })
    }
}

pub fn is_variable_input(node: &Node, index: usize) -> bool {
    node.input_types()[index] == DType::Resource || node.is_ref_input(index)
}
