//! FarmHash's `Fingerprint64`. The `farmhash` crate gives other values for lengths of 128, 192 and
//! so on, which would put such strings in other buckets than TensorFlow does.

use std::num::Wrapping;

type Word = Wrapping<u64>;

const K0: Word = Wrapping(0xc3a5_c85c_97cb_3127);
const K1: Word = Wrapping(0xb492_b66f_be98_f273);
const K2: Word = Wrapping(0x9ae1_6a3b_2f90_404f);

pub fn fingerprint64(bytes: &[u8]) -> u64 {
    let Wrapping(hash) = match bytes.len() {
        0..=16 => short(bytes),
        17..=64 => medium(bytes),
        _ => long(bytes),
    };
    hash
}

fn word(bytes: &[u8], at: usize) -> Word {
    Wrapping(u64::from_le_bytes(std::array::from_fn(|offset| bytes[at + offset])))
}

fn rotate(word: Word, bits: u32) -> Word {
    Wrapping(word.0.rotate_right(bits))
}

fn mix(word: Word) -> Word {
    word ^ word >> 47
}

fn pair(first: Word, second: Word, factor: Word) -> Word {
    mix((second ^ mix((first ^ second) * factor)) * factor) * factor
}

fn short(bytes: &[u8]) -> Word {
    let len = bytes.len();
    let count = Wrapping(len as u64);
    let factor = K2 + (count << 1);
    let byte = |at: usize| Wrapping(u64::from(bytes[at]));
    let half = |at: usize| (0..4).map(|offset| byte(at + offset) << (8 * offset)).sum::<Word>();
    match len {
        0 => K2,
        1..4 => {
            let front = byte(0) + (byte(len / 2) << 8);
            let back = count + (byte(len - 1) << 2);
            mix((front * K2) ^ (back * K0)) * K2
        }
        4..8 => pair(count + (half(0) << 3), half(len - 4), factor),
        _ => {
            let front = word(bytes, 0) + K2;
            let back = word(bytes, len - 8);
            pair(rotate(back, 37) * factor + front, (rotate(front, 25) + back) * factor, factor)
        }
    }
}

fn medium(bytes: &[u8]) -> Word {
    let len = bytes.len();
    let factor = K2 + Wrapping(2 * len as u64);
    let fold = |[a, b, c, d]: [Word; 4], key: Word| {
        let first = rotate(a + b, 43) + rotate(c, 30) + d;
        (first, pair(first, a + rotate(b + key, 18) + c, factor))
    };
    let head = word(bytes, 0) * if len <= 32 { K1 } else { K2 };
    let ends = [head, word(bytes, 8), word(bytes, len - 8) * factor, word(bytes, len - 16) * K2];
    let (sum, hash) = fold(ends, K2);
    if len <= 32 {
        return hash;
    }
    let inner = [
        word(bytes, 16) * factor,
        word(bytes, 24),
        (sum + word(bytes, len - 32)) * factor,
        (hash + word(bytes, len - 24)) * factor,
    ];
    fold(inner, head).1
}

fn long(bytes: &[u8]) -> Word {
    const SEED: Word = Wrapping(81);
    let y = SEED * K1 + Wrapping(113);
    let z = mix(y * K2 + Wrapping(113)) * K2;
    let mut state = State { x: SEED * K2 + word(bytes, 0), y, z, ..State::default() };
    // The last block is the last 64 bytes, which may overlap the one before.
    let before_last = bytes.len() - 1;
    for block in bytes[..before_last].as_chunks::<64>().0 {
        state.absorb(block, K1, Wrapping(1));
    }
    let factor = K1 + ((state.z & Wrapping(0xff)) << 1);
    state.w[0] += (before_last % 64) as u64;
    state.v[0] += state.w[0];
    state.w[0] += state.v[0];
    state.absorb(&bytes[bytes.len() - 64..], factor, Wrapping(9));

    let State { x, y, z, v, w } = state;
    pair(pair(v[0], w[0], factor) + mix(y) * K0 + z, pair(v[1], w[1], factor) + x, factor)
}

#[derive(Default)]
struct State {
    x: Word,
    y: Word,
    z: Word,
    v: [Word; 2],
    w: [Word; 2],
}

impl State {
    fn absorb(&mut self, block: &[u8], factor: Word, weight: Word) {
        let Self { x, y, z, v, w } = *self;
        let x = (rotate(x + y + v[0] + word(block, 8), 37) * factor) ^ (w[1] * weight);
        let y = rotate(y + v[1] + word(block, 48), 42) * factor + v[0] * weight + word(block, 40);
        let z = rotate(z + w[0], 33) * factor;
        let v = weak(block, v[1] * factor, x + w[0]);
        let w = weak(&block[32..], z + w[1], y + word(block, 16));
        *self = Self { x: z, y, z: x, v, w };
    }
}

/// Two words from 32 bytes and two seeds.
fn weak(bytes: &[u8], first: Word, second: Word) -> [Word; 2] {
    let start = first + word(bytes, 0);
    let sum = start + word(bytes, 8) + word(bytes, 16);
    let last = word(bytes, 24);
    [sum + last, rotate(second + start + last, 21) + rotate(sum, 44) + start]
}
