//! What a test may need that is too slow to fetch or build for every run.

use anyhow::{Result, bail};

use super::Environment;
use crate::arch::Arch;
use crate::setup::{kubernetes, on_demand, toolchains};
use crate::{build, dist, host};

/// Returns the variables that tell the test where to look.
pub fn provide(need: &str, agent: &build::Agent) -> Result<Environment> {
    let packages = |arch| {
        dist::build(arch, agent.given()?.as_deref(), &host::target_dir().join("test-packages"))
    };
    let paths = match need {
        "containers" => vec![("PASS_TESTS_ENGINES", on_demand::container_engines()?)],
        "kubernetes" => vec![("PASS_TESTS_KUBERNETES", kubernetes::install()?)],
        "toolchains" => vec![("PASS_TESTS_TOOLCHAINS", toolchains::install()?)],
        "packages" => {
            let dist::Packages { deb, tarball } = packages(Arch::X86_64)?;
            vec![("PASS_TESTS_DEB", deb), ("PASS_TESTS_TARBALL", tarball)]
        }
        "arm64-packages" => vec![("PASS_TESTS_ARM64_TARBALL", packages(Arch::Arm64)?.tarball)],
        _ => bail!("a test needs {need}, which is unknown"),
    };
    Ok(paths.into_iter().map(|(name, path)| (name, path.into())).collect())
}
