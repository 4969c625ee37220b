//! What a worker remembers of a bucket between requests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Context, Service, Vendor};
use crate::error::Result;

/// A directory of small files must not parse the settings once for each.
const SETTINGS_LAST: Duration = Duration::from_secs(1);

pub struct Bucket {
    vendor: &'static Vendor,
    pub name: String,
    pub context: Arc<Context>,
    service: Mutex<Option<(Instant, Arc<dyn Service>)>>,
    /// A location, and the region that it named for this bucket.
    learned: Mutex<Option<(String, String)>>,
}

impl Bucket {
    pub fn new(vendor: &'static Vendor, name: &str, context: Arc<Context>) -> Self {
        Self { vendor, name: name.to_owned(), context, service: Mutex::default(), learned: Mutex::default() }
    }

    pub async fn recent_service(self: &Arc<Self>) -> Result<Arc<dyn Service>> {
        let recent = self.service.lock().clone().filter(|(loaded, _)| loaded.elapsed() < SETTINGS_LAST);
        match recent {
            Some((_, service)) => Ok(service),
            None => self.current_service().await,
        }
    }

    pub async fn current_service(self: &Arc<Self>) -> Result<Arc<dyn Service>> {
        let bucket = self.clone();
        let service =
            tokio::task::spawn_blocking(move || (bucket.vendor.load)(&bucket.name, &bucket.context)).await??;
        *self.service.lock() = Some((Instant::now(), service.clone()));
        Ok(service)
    }

    pub fn region(&self, service: &dyn Service) -> String {
        let learned = self.learned.lock().clone().filter(|(location, _)| *location == service.location());
        learned.map_or_else(|| service.region().to_owned(), |(_, region)| region)
    }

    pub fn learn_region(&self, service: &dyn Service, region: &str) {
        *self.learned.lock() = Some((service.location(), region.to_owned()));
    }
}
