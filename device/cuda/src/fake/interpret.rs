//! The naive twin of the CUDA kernels: one element at a time, in double precision.

use std::cell::Cell;

use rondel_status::{Result, ensure};
use rondel_tensor::{DType, bf16, f16};

use super::memory::{Actor, Memory};
use crate::command::{Command, Kind};
use crate::{Function, Reduction};

/// An operand, and the span of its elements that has been used.
struct Port<'a> {
    bytes: &'a [Cell<u8>],
    offset: usize,
    immediate: Option<u64>,
    dtype: DType,
    size: usize,
    used: Cell<(isize, isize)>,
}

impl Port<'_> {
    fn element(&self, at: isize) -> &[Cell<u8>] {
        let (low, high) = self.used.get();
        self.used.set((low.min(at), high.max(at)));
        &self.bytes[self.offset.wrapping_add_signed(at * self.size as isize)..][..self.size]
    }

    fn bits(&self, at: isize) -> u64 {
        self.immediate.unwrap_or_else(|| {
            self.element(at).iter().rfold(0, |bits, byte| bits << 8 | u64::from(byte.get()))
        })
    }

    fn set_bits(&self, at: isize, bits: u64) {
        for (cell, byte) in self.element(at).iter().zip(bits.to_le_bytes()) {
            cell.set(byte);
        }
    }

    fn integer(&self, at: isize) -> i128 {
        let bits = self.bits(at);
        let unused = 64 - 8 * self.size;
        let is_signed = matches!(self.dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
        if is_signed { i128::from((bits << unused) as i64 >> unused) } else { bits.into() }
    }

    fn get(&self, at: isize) -> f64 {
        match self.dtype {
            DType::F32 => f32::from_bits(self.bits(at) as u32).into(),
            DType::F64 => f64::from_bits(self.bits(at)),
            DType::F16 => f16::from_bits(self.bits(at) as u16).into(),
            DType::BF16 => bf16::from_bits(self.bits(at) as u16).into(),
            _ => self.integer(at) as f64,
        }
    }

    fn set(&self, at: isize, value: f64) {
        let bits = match self.dtype {
            DType::F32 => (value as f32).to_bits().into(),
            DType::F16 => f16::from_f32(value as f32).to_bits().into(),
            DType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
            _ => value.to_bits(),
        };
        self.set_bits(at, bits);
    }
}

/// The type of each operand that the command has.
fn operand_types(dtype: DType, command: &Command) -> [Option<DType>; 4] {
    let own = Some(dtype);
    let other = Some(DType::from_number(command.other.into()));
    let indices = Some(DType::U32);
    match command.kind() {
        Kind::Map | Kind::Vector => match Function::ALL[usize::from(command.function)] {
            Function::Cast => [own, other, None, None],
            Function::Select => [own, own, own, Some(DType::Bool)],
            function if function.compares() => [Some(DType::Bool), own, own, None],
            _ => [own; 4],
        },
        Kind::Reduce => {
            [if command.function >= Reduction::ArgMin as u8 { other } else { own }, own, None, None]
        }
        Kind::Gather | Kind::Segments => [own, own, indices, None],
        Kind::Softmax => [own, own, None, None],
        Kind::CrossEntropy => [own, own, indices, own],
        Kind::MatMul => [own, own, own, None],
        Kind::Literal => [Some(DType::U8), None, None, None],
    }
}

pub(super) fn run(
    memory: &mut Memory,
    actor: &Actor,
    dtype: DType,
    command: &Command,
) -> Result<()> {
    let types = operand_types(dtype, command);
    let addresses: [_; 4] = std::array::from_fn(|slot| {
        (types[slot].is_some() && command.immediates >> slot & 1 == 0)
            .then_some(command.operands[slot])
    });
    let operands = memory.operands(actor, addresses)?;
    let ports: [_; 4] = std::array::from_fn(|slot| {
        let (bytes, offset) = operands[slot];
        let dtype = types[slot].unwrap_or(dtype);
        let immediate = addresses[slot].is_none().then_some(command.operands[slot]);
        let size = dtype.size().unwrap_or(1);
        let used = Cell::new((isize::MAX, isize::MIN));
        Port { bytes, offset, immediate, dtype, size, used }
    });
    let is_aligned = |port: &Port<'_>| {
        port.offset.is_multiple_of(if command.kind() == Kind::Vector { 16 } else { port.size })
    };
    ensure!(ports.iter().all(is_aligned), Internal, "an operand of {command:?} is misaligned");
    match command.kind() {
        Kind::MatMul => multiply(command, &ports),
        _ => (0..command.count as isize).for_each(|i| step(command, &ports, i)),
    }
    for (slot, ((low, high), size)) in
        ports.map(|port| (port.used.get(), port.size)).into_iter().enumerate()
    {
        if low <= high {
            let address = command.operands[slot].wrapping_add_signed(low as i64 * size as i64);
            let writes = slot == 0 || (slot == 3 && command.kind() == Kind::CrossEntropy);
            memory.touch(actor, address, (high - low + 1) as usize * size, writes)?;
        }
    }
    Ok(())
}

/// A batch of matrix products. Each element is decoded once, since the training cases spend their
/// time here.
fn multiply(command: &Command, [out, a, b, _]: &[Port<'_>; 4]) {
    let [m, n, depth, ..] = command.dims.map(|size| size as isize);
    let [_, left, right, _] = command.strides.map(|all| all.map(|by| by as isize));
    for batch in 0..(command.count as isize).checked_div(m * n).unwrap_or(0) {
        let rows = Vec::from_iter(
            (0..depth * n)
                .map(|at| b.get(batch * right[0] + at / n * right[1] + at % n * right[2])),
        );
        for i in 0..m {
            let mut sums = vec![0.0; n as usize];
            for (k, row) in (0..).zip(rows.chunks(n as usize)) {
                let factor = a.get(batch * left[0] + i * left[1] + k * left[2]);
                for (sum, value) in sums.iter_mut().zip(row) {
                    *sum += factor * value;
                }
            }
            for (j, sum) in (0..).zip(sums) {
                out.set((batch * m + i) * n + j, sum);
            }
        }
    }
}

/// Computes element or row `i` of the result.
fn step(command: &Command, ports: &[Port<'_>; 4], i: isize) {
    let [out, a, b, c] = ports;
    let dims = command.dims.map(|size| size as isize);
    match command.kind() {
        Kind::Map | Kind::Vector => {
            let mut at = [0; 4];
            let mut rest = i;
            for axis in (0..usize::from(command.rank)).rev() {
                for (at, strides) in at.iter_mut().zip(&command.strides) {
                    *at += rest % dims[axis] * strides[axis] as isize;
                }
                rest /= dims[axis];
            }
            map(Function::ALL[usize::from(command.function)], ports, at);
        }
        Kind::Reduce => {
            let [axis, inner, parts, length, ..] = dims;
            let row = i / inner;
            let reduction = Reduction::ALL[usize::from(command.function)];
            let range = row % parts * length..axis.min((row % parts + 1) * length);
            let values = range.map(|k| a.get((row / parts * axis + k) * inner + i % inner));
            match reduction {
                Reduction::Sum => out.set(i, values.fold(0.0, |total, value| total + value)),
                Reduction::Mean => out.set(i, values.sum::<f64>() / command.operands[2] as f64),
                Reduction::Product => out.set(i, values.product()),
                Reduction::Min => out.set(i, values.fold(f64::INFINITY, least)),
                Reduction::Max => out.set(i, values.fold(f64::NEG_INFINITY, greatest)),
                Reduction::ArgMin | Reduction::ArgMax => {
                    let sign = if reduction == Reduction::ArgMin { 1.0 } else { -1.0 };
                    let better = |best: (f64, u64), (value, k)| {
                        if sign * value < best.0 { (sign * value, k) } else { best }
                    };
                    out.set_bits(i, values.zip(0..).fold((f64::INFINITY, 0), better).1);
                }
            }
        }
        Kind::Gather => {
            let [axis, picks, inner, ..] = dims;
            let row = i / dims[2];
            out.set_bits(
                i,
                a.bits((row / picks * axis + b.bits(row % picks) as isize) * inner + i % inner),
            );
        }
        Kind::Segments => {
            let [segments, inner, ..] = dims;
            let rows = (b.bits(i / inner)..b.bits(i / inner + 1))
                .map(|k| b.bits(segments + 1 + k as isize) as isize);
            out.set(i, rows.fold(0.0, |total, row| total + a.get(row * inner + i % inner)));
        }
        Kind::Softmax | Kind::CrossEntropy => {
            let row = i * dims[0]..(i + 1) * dims[0];
            let top = row.clone().map(|at| a.get(at)).fold(f64::NEG_INFINITY, greatest);
            let log_total = row.clone().map(|at| (a.get(at) - top).exp()).sum::<f64>().ln();
            let label =
                (command.kind() == Kind::CrossEntropy).then(|| row.start + b.bits(i) as isize);
            for at in row {
                let log = a.get(at) - top - log_total;
                let is_label = label == Some(at);
                if is_label {
                    c.set(i, -log);
                }
                out.set(at, if command.extra == 0 { log.exp() - f64::from(is_label) } else { log });
            }
        }
        Kind::MatMul => unreachable!("a product is computed as a whole"),
        Kind::Literal => out.set_bits(i, bytemuck::bytes_of(&command.strides)[i as usize].into()),
    }
}

fn least(a: f64, b: f64) -> f64 {
    if a < b || a.is_nan() { a } else { b }
}

fn greatest(a: f64, b: f64) -> f64 {
    if a > b || a.is_nan() { a } else { b }
}

fn map(function: Function, [out, a, b, c]: &[Port<'_>; 4], [o, i, j, k]: [isize; 4]) {
    use Function::*;
    match function {
        Copy => out.set_bits(o, a.bits(i)),
        Select => out.set_bits(o, if c.bits(k) != 0 { a.bits(i) } else { b.bits(j) }),
        _ if function.compares() && a.dtype.is_float() => {
            out.set_bits(o, compare(function, a.get(i), b.get(j)));
        }
        _ if function.compares() => out.set_bits(o, compare(function, a.integer(i), b.integer(j))),
        _ if out.dtype.is_float() => out.set(o, float(function, a.get(i), b.get(j), c.get(k))),
        _ => {
            let x = a.integer(i);
            let y = b.integer(j);
            let value = match function {
                Add => x + y,
                Sub => x - y,
                Mul => x * y,
                Min => x.min(y),
                Max => x.max(y),
                _ => x.checked_div(y).unwrap_or(0),
            };
            out.set_bits(o, value as u64);
        }
    }
}

fn compare<T: PartialOrd>(function: Function, a: T, b: T) -> u64 {
    u64::from(match function {
        Function::Equal => a == b,
        Function::NotEqual => a != b,
        Function::Less => a < b,
        Function::LessEqual => a <= b,
        Function::Greater => a > b,
        _ => a >= b,
    })
}

fn float(function: Function, a: f64, b: f64, c: f64) -> f64 {
    use Function::*;
    match function {
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Min => least(a, b),
        Max => greatest(a, b),
        MulAdd => a * b + c,
        SubMul => a - b * c,
        Neg => -a,
        Abs => a.abs(),
        Square => a * a,
        Sqrt => a.sqrt(),
        Rsqrt => a.sqrt().recip(),
        Reciprocal => a.recip(),
        Exp => a.exp(),
        Log => a.ln(),
        Log1p => a.ln_1p(),
        Tanh => a.tanh(),
        Sigmoid => 1.0 / (1.0 + (-a).exp()),
        Erf => libm::erf(a),
        Erfc => libm::erfc(a),
        Sin => a.sin(),
        Cos => a.cos(),
        Floor => a.floor(),
        Relu => greatest(a, 0.0),
        SquaredDifference => (a - b) * (a - b),
        Pow => a.powf(b),
        ReluGrad if b > 0.0 => a,
        ReluGrad => 0.0,
        TanhGrad => b * (1.0 - a * a),
        SigmoidGrad => b * a * (1.0 - a),
        SqrtGrad | RsqrtGrad if b == 0.0 => 0.0,
        SqrtGrad => b * 0.5 / a,
        RsqrtGrad => -0.5 * b * a * a * a,
        Copy | Cast | Select | Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual => a,
    }
}
