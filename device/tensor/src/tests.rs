use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use rondel_status::Code;

use crate::*;

#[test]
fn the_only_owner_writes_in_place() {
    let mut tensor = Tensor::vector(&[0u64; 9]);
    let before = tensor.as_bytes().unwrap().as_ptr();
    assert_eq!(tensor.as_bytes_mut().unwrap().as_ptr(), before);
    assert_eq!(before.addr() % 64, 0);
}

#[test]
fn a_shared_variant_is_cloned_before_a_write() {
    let first = Tensor::variant(vec![1]);
    let mut second = first.clone();
    second.as_mut_object::<Vec<i32>>().unwrap().push(2);
    assert_eq!(first.as_object::<Vec<i32>>().unwrap(), &[1]);
    assert_eq!(second.as_object::<Vec<i32>>().unwrap(), &[1, 2]);
}

#[test]
fn bad_requests_are_errors() {
    let allocator: Arc<dyn Allocator> = Arc::new(HostAllocator::with_limit(1000));
    assert_eq!(
        Tensor::allocate(&allocator, DType::F32, [251].into()).unwrap_err().code(),
        Code::ResourceExhausted
    );
    assert_eq!(
        Tensor::zeros(DType::U8, [0, usize::MAX, 2]).unwrap_err().code(),
        Code::InvalidArgument
    );
    assert_eq!(
        Tensor::zeros(DType::from_number(24), []).unwrap_err().message(),
        "tensors of TensorFlow's type 24 are not supported"
    );
    assert_eq!(
        Tensor::scalar(7i64).bitcast(DType::C64).and_then(|z| z.bitcast(DType::I64)),
        Ok(7i64.into())
    );
    assert!(Tensor::from_slice([2], &[1]).is_err());
    assert!(Tensor::scalar(1).as_slice::<f32>().is_err());
    assert!(Tensor::scalar(2u8).bitcast(DType::Bool).unwrap().item::<bool>().is_err());
}

#[test]
fn another_threads_cache_gives_way_at_the_limit() {
    let allocator = HostAllocator::with_limit(4096);
    let allocate =
        |bytes: usize| Tensor::allocate(allocator.for_this_thread(), DType::U8, [bytes].into());
    drop(allocate(4096).unwrap());
    assert_eq!((allocator.stats().bytes_in_use, allocator.stats().cached_bytes), (0, 4096));
    let held = std::thread::scope(|scope| scope.spawn(|| allocate(2048)).join().unwrap().unwrap());
    assert_eq!(allocator.stats().bytes_in_use, held.len());
    assert_eq!(allocate(4096).unwrap_err().code(), Code::ResourceExhausted);
}

#[test]
fn an_alias_shares_the_buffer_but_no_write() {
    let original = Tensor::vector(&[1u64; 9]);
    let mut alias = original.alias();
    assert_eq!(alias.as_bytes().unwrap().as_ptr(), original.as_bytes().unwrap().as_ptr());
    alias.as_mut_slice::<u64>().unwrap().fill(2);
    assert_eq!((original, alias), ([1u64; 9].into(), [2u64; 9].into()));
}

#[test]
fn text_elides_the_middle_and_escapes_strings() {
    assert_eq!(
        Tensor::vector(&Vec::from_iter(0..100)).to_string(),
        "int32[100] [0 1 2 ... 97 98 99]"
    );
    assert_eq!(format!("{:#}", Tensor::from([10.0, 1e-30, 0.5])), "[10 1e-30 0.5]");
    assert_eq!(format!("{:#.2}", Tensor::scalar(0.126f32)), "0.13");
    assert_eq!(Tensor::string("é\n").to_string(), "string[] \"é\\n\"");
}

proptest! {
    #[test]
    fn a_write_to_a_view_shows_nowhere_else(values in vec(any::<i16>(), 1..60), a: usize, b: usize) {
        let a = a % values.len();
        let b = b % values.len();
        let range = a.min(b)..a.max(b);
        let whole = Tensor::vector(&values);
        let mut view = whole.view(range.start, [range.len()]).unwrap();
        prop_assert_eq!(view.as_mut_slice::<i16>().unwrap(), &values[range]);
        view.as_mut_slice::<i16>().unwrap().fill(0);
        prop_assert_eq!(whole.as_slice::<i16>().unwrap(), values);
    }

    #[test]
    fn the_allocator_counts_and_bounds_its_cache(sizes in vec((1..100_000usize, any::<bool>()), 1..60), shelves: bool) {
        let host = HostAllocator::default();
        let mut live = Vec::new();
        let allocator: &dyn Allocator = if shelves { &**host.for_this_thread() } else { &host };
        for (count, (bytes, release)) in (1..).zip(sizes) {
            let block = allocator.allocate(bytes).unwrap();
            prop_assert!((bytes..=(bytes + bytes / 4).max(64)).contains(&block.len()));
            if release { allocator.release(block) } else { live.push(block) }
            let stats = allocator.stats();
            prop_assert_eq!(stats.bytes_in_use, live.iter().map(|block| block.len()).sum::<usize>());
            prop_assert_eq!(stats.allocations, count);
            prop_assert!(stats.cached_bytes <= 2 * stats.peak_bytes + (usize::from(shelves) << 20));
        }
    }

    #[test]
    fn type_numbers_and_names_round_trip(number in 1..=23) {
        let dtype = DType::from_number(number);
        prop_assert_eq!((dtype.number(), DType::from_number(number + 100)), (number, dtype));
        prop_assert_eq!(dtype.to_string().parse::<DType>().unwrap(), dtype);
    }

    #[test]
    fn a_merge_admits_what_both_admit(a in vec(-1..2i64, 2), b in vec(-1..2i64, 2), shape in vec(0..2usize, 2)) {
        let a = PartialShape::from_signed(&a);
        let b = PartialShape::from_signed(&b);
        prop_assert_eq!(a.merge(&b).is_ok_and(|both| both.admits(&shape)), a.admits(&shape) && b.admits(&shape));
    }
}

#[test]
fn allocators_share_a_budget_and_give_up_their_caches_for_each_other() {
    let budget = crate::MemoryBudget::new(4096);
    let first = HostAllocator::within(budget.clone());
    let second = HostAllocator::within(budget);
    let block = first.for_this_thread().allocate(3072).unwrap();
    let refused = second.allocate(2048).err().unwrap();
    assert_eq!(
        refused.to_string(),
        "ResourceExhausted: 2048 more bytes, with 3072 in use, exceed the memory limit of 4096"
    );

    first.for_this_thread().release(block);
    second.release(second.allocate(4096).unwrap());
    assert_eq!(first.stats().cached_bytes, 0);
    drop(second);
    assert!(first.allocate(4096).is_ok());
}
