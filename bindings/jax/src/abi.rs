//! The functions that XLA calls.
//!
//! # Safety
//! Each needs what MPI's standard asks of its arguments: pointers that are valid for their counts until
//! the transfer has ended, and handles that this library has given and that have not been freed. A
//! communicator's or a request's handle is the address of its box.
#![allow(non_snake_case, clippy::too_many_arguments)]

use std::cell::RefCell;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use rondel_collectives::Request;
use rondel_status::{Result, Status, bail, ensure, status};

use crate::communicator::{self, Communicator};
use crate::reduction::{Datatype, Reduction};
use crate::symbols::{COMM_WORLD, ERR_OTHER, IN_PLACE, SUCCESS, THREAD_MULTIPLE};

/// The size of the caller's buffer for an error's text.
const MAX_ERROR_STRING: usize = 1024;

thread_local! {
    /// A caller asks for an error's text right after it has got its code.
    static LAST_ERROR: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Runs a call, and returns MPI's code for how it went.
pub fn report(call: impl FnOnce() -> Result<()>) -> c_int {
    let outcome = catch_unwind(AssertUnwindSafe(call));
    match outcome.unwrap_or_else(|panic| Err(Status::from_panic("a collective", &*panic))) {
        Ok(()) => SUCCESS,
        Err(error) => {
            LAST_ERROR.set(format!("rondel: {error}"));
            ERR_OTHER
        }
    }
}

/// Some of the caller's memory.
struct Buffer(NonNull<[u8]>);

// SAFETY: the caller lends the memory to whichever thread does the transfer.
unsafe impl Send for Buffer {}

impl Buffer {
    /// # Safety
    /// The memory must be valid, and used by nothing else, for as long as this lives.
    unsafe fn new(start: *const u8, count: usize, datatype: Datatype) -> Self {
        let len = count * datatype.size();
        let start = NonNull::new(start.cast_mut()).filter(|_| len > 0);
        Self(NonNull::slice_from_raw_parts(start.unwrap_or(NonNull::<u64>::dangling().cast()), len))
    }

    /// A copy, if this input overlaps an output.
    fn apart_from(&self, output: &Self) -> Option<Vec<u64>> {
        let [ours, theirs] = [self, output].map(|it| it.0.addr().get());
        let overlaps = ours < theirs + output.0.len() && theirs < ours + self.0.len();
        overlaps.then(|| bytemuck::pod_collect_to_vec(self.as_ref()))
    }

    /// Gives `call` this as its input, and an output.
    fn with(
        self,
        mut output: Self,
        call: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        match self.apart_from(&output) {
            Some(copy) => call(&bytemuck::cast_slice(&copy)[..self.0.len()], output.as_mut()),
            None => call(self.as_ref(), output.as_mut()),
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: as `new` requires.
        unsafe { self.0.as_ref() }
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as `new` requires. Only a buffer that is received into is asked for this.
        unsafe { self.0.as_mut() }
    }
}

fn natural(number: c_int) -> Result<usize> {
    usize::try_from(number).map_err(|_| {
        status!(
            InvalidArgument,
            "{number} is no count or rank: XLA passes MPI at most 2^31 of anything"
        )
    })
}

/// # Safety
/// See the module.
unsafe fn buffer(start: *const u8, count: c_int, datatype: usize) -> Result<Buffer> {
    ensure!(start.addr() != IN_PLACE, Unimplemented, "rondel does not support MPI_IN_PLACE");
    // SAFETY: the caller's promise.
    Ok(unsafe { Buffer::new(start, natural(count)?, Datatype::from_handle(datatype)?) })
}

/// # Safety
/// See the module.
unsafe fn communicator<'a>(handle: usize) -> Result<&'a Communicator> {
    ensure!(
        handle > COMM_WORLD,
        Unimplemented,
        "rondel has calls only on a communicator from a split"
    );
    // SAFETY: it is the address of a box that has not been freed.
    Ok(unsafe { &*std::ptr::with_exposed_provenance(handle) })
}

/// Messages are matched in order, which is MPI's rule only if all have one tag.
fn peer(rank: c_int, tag: c_int) -> Result<usize> {
    ensure!(tag == 0, Unimplemented, "rondel supports only the MPI tag 0");
    natural(rank)
}

fn into_handle<T>(value: T) -> usize {
    Box::into_raw(Box::new(value)).expose_provenance()
}

/// # Safety
/// It must come from [`into_handle`] for this type, and is not used again.
unsafe fn from_handle<T>(handle: usize) -> Box<T> {
    // SAFETY: the caller's promise.
    unsafe { Box::from_raw(std::ptr::with_exposed_provenance_mut(handle)) }
}

#[unsafe(no_mangle)]
extern "C" fn MPIABI_Init_thread(_: usize, _: usize, _: c_int, provided: &mut c_int) -> c_int {
    *provided = THREAD_MULTIPLE;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn MPIABI_Finalize() -> c_int {
    communicator::leave_world();
    SUCCESS
}

/// XLA refuses any other thread than the main one, and any will do here.
#[unsafe(no_mangle)]
extern "C" fn MPIABI_Is_thread_main(flag: &mut c_int) -> c_int {
    *flag = 1;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn MPIABI_Error_string(
    _: c_int,
    text: *mut [u8; MAX_ERROR_STRING],
    len: &mut c_int,
) -> c_int {
    LAST_ERROR.with_borrow(|error| {
        let mut padded = [0; MAX_ERROR_STRING];
        let end = error.floor_char_boundary(MAX_ERROR_STRING - 1);
        padded[..end].copy_from_slice(&error.as_bytes()[..end]);
        // SAFETY: see the module.
        unsafe { text.write(padded) };
        *len = end as c_int;
    });
    SUCCESS
}

/// # Safety
/// See the module.
unsafe fn position(handle: usize) -> Result<[usize; 2]> {
    if handle == COMM_WORLD {
        return communicator::position_in_world();
    }
    // SAFETY: the caller's promise.
    unsafe { communicator(handle) }.map(|it| [it.rank, it.size])
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Comm_rank(handle: usize, rank: &mut c_int) -> c_int {
    // SAFETY: see the module.
    report(|| unsafe { position(handle) }.map(|[own, _]| *rank = own as c_int))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Comm_size(handle: usize, size: &mut c_int) -> c_int {
    // SAFETY: see the module.
    report(|| unsafe { position(handle) }.map(|[_, all]| *size = all as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn MPIABI_Comm_split(
    parent: usize,
    colour: c_int,
    key: c_int,
    new: &mut usize,
) -> c_int {
    report(|| {
        ensure!(parent == COMM_WORLD, Unimplemented, "rondel splits only MPI_COMM_WORLD");
        *new = into_handle(Communicator::split(colour, key));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Comm_free(handle: &mut usize) -> c_int {
    if *handle > COMM_WORLD {
        // SAFETY: see the module.
        drop(unsafe { from_handle::<Communicator>(std::mem::take(handle)) });
    }
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Allreduce(
    input: *const u8,
    output: *mut u8,
    count: c_int,
    datatype: usize,
    op: usize,
    handle: usize,
) -> c_int {
    report(|| {
        let reduction = Reduction::from_handles(datatype, op)?;
        // SAFETY: see the module. The copy comes before any reference to the output.
        let (communicator, mut values) = unsafe {
            let values = buffer(output, count, datatype)?;
            if input.addr() != IN_PLACE && input != output && count > 0 {
                output.copy_from(input, values.0.len());
            }
            (communicator(handle)?, values)
        };
        communicator.run(|group| reduction.all_reduce(group, values.as_mut()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Allgather(
    input: *const u8,
    count: c_int,
    datatype: usize,
    output: *mut u8,
    count_from_each: c_int,
    output_datatype: usize,
    handle: usize,
) -> c_int {
    report(|| {
        // SAFETY: see the module.
        let (communicator, mine) =
            unsafe { (communicator(handle)?, buffer(input, count, datatype)?) };
        communicator.run(|group| {
            let total = natural(count_from_each)? * group.size();
            // SAFETY: see the module.
            let all =
                unsafe { Buffer::new(output, total, Datatype::from_handle(output_datatype)?) };
            mine.with(all, |mine, all| group.all_gather(mine, all))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Reduce_scatter(
    input: *const u8,
    output: *mut u8,
    counts: *const c_int,
    datatype: usize,
    op: usize,
    handle: usize,
) -> c_int {
    report(|| {
        let reduction = Reduction::from_handles(datatype, op)?;
        // SAFETY: see the module.
        unsafe { communicator(handle) }?.run(|group| {
            // SAFETY: see the module.
            let counts = unsafe { std::slice::from_raw_parts(counts, group.size()) };
            if input.addr() == IN_PLACE || counts.iter().any(|&count| count != counts[0]) {
                bail!(
                    Unimplemented,
                    "rondel's MPI_Reduce_scatter needs equal parts and two buffers"
                );
            }
            let total = natural(counts[0])? * group.size();
            // SAFETY: see the module.
            let (all, mine) = unsafe {
                (
                    Buffer::new(input, total, reduction.datatype),
                    buffer(output, counts[0], datatype)?,
                )
            };
            all.with(mine, |all, mine| reduction.reduce_scatter(group, all, mine))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Sendrecv(
    input: *const u8,
    count: c_int,
    datatype: usize,
    to: c_int,
    tag: c_int,
    output: *mut u8,
    output_count: c_int,
    output_datatype: usize,
    from: c_int,
    output_tag: c_int,
    handle: usize,
    _status: usize,
) -> c_int {
    report(|| {
        let (to, from) = (peer(to, tag)?, peer(from, output_tag)?);
        // SAFETY: see the module.
        let (communicator, sent, received) = unsafe {
            let received = buffer(output, output_count, output_datatype)?;
            (communicator(handle)?, buffer(input, count, datatype)?, received)
        };
        sent.with(received, |sent, received| {
            communicator.run(|group| group.send_recv(sent, to, received, from))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Isend(
    input: *const u8,
    count: c_int,
    datatype: usize,
    to: c_int,
    tag: c_int,
    handle: usize,
    request: &mut usize,
) -> c_int {
    report(|| {
        // SAFETY: see the module.
        let (communicator, sent) =
            unsafe { (communicator(handle)?, buffer(input, count, datatype)?) };
        *request =
            into_handle(communicator.run(|group| Ok(group.start_send(sent, peer(to, tag)?)))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Irecv(
    output: *mut u8,
    count: c_int,
    datatype: usize,
    from: c_int,
    tag: c_int,
    handle: usize,
    request: &mut usize,
) -> c_int {
    report(|| {
        // SAFETY: see the module.
        let (communicator, received) =
            unsafe { (communicator(handle)?, buffer(output, count, datatype)?) };
        let start = |group: &mut _| {
            Ok(rondel_collectives::Group::start_recv(group, received, peer(from, tag)?))
        };
        *request = into_handle(communicator.run(start)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Wait(request: &mut usize, _status: usize) -> c_int {
    if *request == 0 {
        return SUCCESS;
    }
    // SAFETY: see the module.
    let request = unsafe { from_handle::<Request<Buffer>>(std::mem::take(request)) };
    report(|| request.wait().map(drop))
}
