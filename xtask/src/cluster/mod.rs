//! A real Kubernetes cluster in a closed network namespace. The control plane runs as plain
//! processes; nodes are QEMU guests or confined processes.

mod control;
mod disk;
mod node;

pub use control::{ControlPlane, Options};
pub use disk::{Kernel, add_programs, busybox_root};
pub use node::{Machine, Node, Spec};
