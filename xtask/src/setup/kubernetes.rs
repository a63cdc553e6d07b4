//! The programs of a cluster, for the suite `kubernetes`. containerd comes with the other engines.

use std::path::PathBuf;

use anyhow::Result;

use super::conda;

const PACKAGES: [&str; 5] = [
    "etcd=3.4.16",
    "kubernetes-client=1.34.3",
    "kubernetes-helm=4.2.0",
    "kubernetes-node=1.34.3",
    "kubernetes-server=1.34.3",
];

/// Returns the directory that holds their `bin`.
pub fn install() -> Result<PathBuf> {
    conda::environment(&PACKAGES)
}
