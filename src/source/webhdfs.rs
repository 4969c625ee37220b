use std::sync::Arc;

use url::Url;

use super::{Settings, Source};
use crate::error::{Fault, Result};

pub fn open(_url: &Url, _settings: &Arc<Settings>, _clients: &Arc<super::http::Clients>) -> Result<Arc<dyn Source>> {
    Err(Fault::other("not supported"))
}
