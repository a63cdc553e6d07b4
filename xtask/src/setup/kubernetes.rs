pub fn install() -> anyhow::Result<std::path::PathBuf> {
    anyhow::bail!("not built yet")
}
