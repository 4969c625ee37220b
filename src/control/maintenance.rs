//! The requests that remove resources from the cache: `cache evict`, `cache clean` and `cache verify`.

use super::caller::Caller;
use super::{ResourceView, Service};
use crate::error::{Cause, During, Fault, Result};

impl Service {
    pub(super) fn evict(&self, ids: &[String], caller: &Caller) -> Result<Vec<ResourceView>> {
        self.containers.clean_up();
        let held = |id: &str| Fault::other(format!("The resource `{id}` is held by a container"));
        let find = |id: &String| match self.cache.by_id(id).filter(|resource| caller.may_see(resource)) {
            None => Err(Cause::Missing.fault(format!("There is no resource `{id}`")).hint("See `sidefs cache list`")),
            Some(resource) if !caller.may_evict(&resource) => {
                Err(Cause::Refused.fault(format!("Only root may evict the public resource `{id}`")))
            }
            Some(resource) if resource.is_held_anywhere() => Err(held(id)),
            Some(resource) => Ok(resource),
        };
        let resources = ids.iter().map(find).collect::<Result<Vec<_>>>()?;
        let views = self.views(resources.iter());
        match resources.iter().find(|resource| !self.cache.evict(resource) && resource.is_held_anywhere()) {
            Some(resource) => Err(held(&resource.record.id)),
            None => Ok(views),
        }
    }

    pub(super) fn clean(&self, caller: &Caller) -> Vec<ResourceView> {
        self.containers.clean_up();
        let own = self.cache.resources().into_iter().filter(|resource| caller.may_evict(resource));
        // Each view is taken first, since an evicted resource has no size or state left to show.
        let viewed = own.map(|resource| (self.view(&resource), resource));
        viewed.filter_map(|(view, resource)| self.cache.evict(&resource).then_some(view)).collect()
    }

    /// Returns how many resources were checked, and the damaged ones.
    pub(super) fn verify(&self, caller: &Caller) -> Result<(usize, Vec<ResourceView>)> {
        let (mut checked, mut damaged) = (0, Vec::new());
        for resource in self.cache.resources().iter().filter(|resource| caller.may_see(resource)) {
            checked += 1;
            if !self.cache.verify(resource).during(|| format!("Cannot verify the resource `{}`", resource.record.id))? {
                damaged.push(self.view(resource));
                if !self.cache.evict(resource) {
                    // The kernel may have cached the damaged bytes.
                    self.cache.prune(resource);
                }
            }
        }
        Ok((checked, damaged))
    }
}
