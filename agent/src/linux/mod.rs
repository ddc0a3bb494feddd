//! The kernel's interfaces: cgroups, mounts, namespaces and processes.

pub mod cgroup;
pub mod descriptors;
pub mod file_locks;
pub mod files;
pub mod fuse;
pub mod host;
pub mod limits;
pub mod mount;
pub mod mount_table;
pub mod namespace;
pub mod open_files;
pub mod packets;
pub mod path_bytes;
pub mod process;
pub mod quota;
pub mod selinux;
pub mod shortage;
pub mod sys;
pub mod tree;
