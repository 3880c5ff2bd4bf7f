//! What a kernel is made from.

use std::any::{Any, TypeId};
use std::sync::Arc;

use foldhash::HashMap;
use rondel_device::{Device, Resources};
use rondel_graph::{FromAttr, Node};
use rondel_status::{Result, Status, status};
use rondel_tensor::DType;

/// Shared objects that some kernels need, such as the collective executor, found by their type.
#[derive(Clone, Debug, Default)]
pub struct Services(HashMap<TypeId, Arc<dyn Any + Send + Sync>>);

impl Services {
    /// Adds a service, replacing any other of its type.
    pub fn insert<T: Any + Send + Sync>(&mut self, service: Arc<T>) {
        self.0.insert(TypeId::of::<T>(), service);
    }

    /// The service of type `T`.
    pub fn get<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.0.get(&TypeId::of::<T>())?.clone().downcast().ok()
    }
}

/// A node on its device: all that a factory knows when it makes a kernel.
#[derive(Clone, Copy, Debug)]
pub struct KernelSpec<'a> {
    node: &'a Node,
    device: &'a Arc<Device>,
    resources: &'a Arc<Resources>,
    services: &'a Services,
}

impl<'a> KernelSpec<'a> {
    /// A spec whose kernel uses the device's resources.
    pub fn new(node: &'a Node, device: &'a Arc<Device>, services: &'a Services) -> Self {
        Self { node, device, resources: device.resources(), services }
    }

    /// Uses other resources, for a session whose state is isolated.
    #[must_use]
    pub fn with_resources(self, resources: &'a Arc<Resources>) -> Self {
        Self { resources, ..self }
    }

    /// The node, with its name, its attributes and the types of its inputs and outputs.
    pub fn node(&self) -> &'a Node {
        self.node
    }

    /// An attribute. Defaults are filled in.
    pub fn attr<T: FromAttr<'a>>(&self, name: &str) -> Result<T> {
        self.node.attrs.get(name)
    }

    /// The device.
    pub fn device(&self) -> &'a Arc<Device> {
        self.device
    }

    /// Where variables are found by name. A kernel may keep what it finds.
    pub fn resources(&self) -> &'a Arc<Resources> {
        self.resources
    }

    /// The service of type `T`, if the runtime was given one.
    pub fn service<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.services.get()
    }

    /// The error for a type that the kernel does not support.
    pub fn unsupported(&self, dtype: DType) -> Status {
        status!(Unimplemented, "{} is not implemented for {dtype}", self.node.op())
    }
}
