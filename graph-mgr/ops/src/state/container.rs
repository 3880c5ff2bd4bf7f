//! Handles to the mutable containers of the first kind of loop: stacks and TensorArrays.
//!
//! A resource handle owns its container. The older ops name theirs by a string, among the step's
//! resources.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rondel_device::Resource;
use rondel_kernel::Variable;
use rondel_sync::Mutex;

use crate::support::prelude::*;

/// A resource handle among the step's resources.
struct Named(Tensor);

impl Resource for Named {}

/// A kernel that gives out a handle to the container from `make`, in the form that the op declares.
/// A second output is the scalar that orders later ops.
pub(super) fn handles<T: Send + 'static>(
    spec: &KernelSpec,
    make: impl Fn(&Context) -> Result<Arc<Mutex<T>>> + Send + Sync + 'static,
) -> Made {
    let node = spec.node();
    let prefix = node.name.clone();
    let by_name = node.output_types()[0] == DType::String;
    let by_reference = node.is_ref_output(0);
    let count = AtomicU64::new(0);
    single(move |context| {
        for flow in 1..context.output_count() {
            context.set_output(flow, Tensor::scalar(0.0f32));
        }
        let handle = Tensor::resource(make(context)?);
        if !by_name {
            return Ok(handle);
        }
        let name = format!("{prefix}/{}", count.fetch_add(1, Ordering::Relaxed));
        context.step().resources().get_or_create("", &name, || Ok(Named(handle)))?;
        let handle = Tensor::from_strings([2], vec![Default::default(), name.as_bytes().into()])?;
        if !by_reference {
            return Ok(handle);
        }
        let reference = Variable::new(name, DType::String);
        reference.lock().set(handle);
        Ok(Tensor::resource(Arc::new(reference)))
    })
}

/// Locks the container that input 0 refers to.
pub(super) fn with<T: 'static, R>(
    context: &Context,
    action: impl FnOnce(&mut T) -> Result<R>,
) -> Result<R> {
    let named;
    let container: &Mutex<T> = match context.input(0).as_object() {
        Ok(container) => container,
        Err(_) => {
            named = by_name(context)?;
            named.0.as_object()?
        }
    };
    action(&mut container.lock())
}

fn by_name(context: &Context) -> Result<Arc<Named>> {
    let handle =
        context.variable(0).map_or_else(|_| Ok(context.input(0).clone()), Variable::read)?;
    let name =
        handle.as_strings().ok().and_then(<[_]>::last).map(|name| String::from_utf8_lossy(name));
    let found = name.map_or(Ok(None), |name| context.step().resources().get("", &name))?;
    found.ok_or_else(|| {
        status!(InvalidArgument, "the handle does not refer to a container of this kind and step")
    })
}
