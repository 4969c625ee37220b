//! What a worker remembers of a bucket between requests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::options::Options;
use crate::error::Result;
use crate::source::Settings;
use crate::source::http::Clients;

/// A directory of small files must not parse the settings once for each.
const OPTIONS_LAST: Duration = Duration::from_secs(1);

pub struct Bucket {
    pub name: String,
    settings: Arc<Settings>,
    pub clients: Arc<Clients>,
    options: Mutex<Option<(Instant, Arc<Options>)>>,
    /// A location, and the region that it named for this bucket.
    learned: Mutex<Option<(String, String)>>,
}

impl Bucket {
    pub fn new(name: &str, settings: Arc<Settings>, clients: Arc<Clients>) -> Self {
        Self { name: name.to_owned(), settings, clients, options: Mutex::default(), learned: Mutex::default() }
    }

    pub async fn recent_options(self: &Arc<Self>) -> Result<Arc<Options>> {
        let recent = self.options.lock().clone().filter(|(loaded, _)| loaded.elapsed() < OPTIONS_LAST);
        match recent {
            Some((_, options)) => Ok(options),
            None => self.current_options().await,
        }
    }

    pub async fn current_options(self: &Arc<Self>) -> Result<Arc<Options>> {
        let bucket = self.clone();
        let options =
            Arc::new(tokio::task::spawn_blocking(move || Options::load(&bucket.name, &bucket.settings)).await??);
        *self.options.lock() = Some((Instant::now(), options.clone()));
        Ok(options)
    }

    pub fn region(&self, options: &Options) -> String {
        let learned = self.learned.lock().clone().filter(|(location, _)| *location == options.endpoint.location());
        learned.map_or_else(|| options.endpoint.region.clone(), |(_, region)| region)
    }

    pub fn learn_region(&self, options: &Options, region: &str) {
        *self.learned.lock() = Some((options.endpoint.location(), region.to_owned()));
    }
}
