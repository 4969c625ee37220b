pub fn check(_mount: Option<&std::ffi::OsStr>) -> crate::error::Result<()> {
    Ok(())
}
