pub fn explain(_client: &crate::control::Client, _path: &std::path::Path) -> crate::error::Result<()> {
    Ok(())
}
