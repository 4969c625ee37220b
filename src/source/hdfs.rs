use std::sync::Arc;

use url::Url;

use super::{Settings, Source};
use crate::error::{Fault, Result};

#[derive(Default)]
pub struct Clusters;

impl Clusters {
    pub fn open(&self, _url: &Url, _settings: &Arc<Settings>) -> Result<Arc<dyn Source>> {
        Err(Fault::other("not supported"))
    }
}
