pub fn write(_directory: &std::path::Path) -> crate::error::Result<()> {
    Ok(())
}
