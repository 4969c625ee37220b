//! A 1 GiB object from Google's and Azure's emulators, a real registry and a mirror of the hub, beside rclone.
//!
//! rclone is told that each store is public, so it has no reason to look for a metadata service.

use crate::Inputs;
use crate::cold::read_through;
use crate::cold_node::ColdNode;
use crate::emulators::Emulator;
use crate::hub_mock::Hub;
use crate::measure::*;
use crate::oci_registry::{Registry, digest};
use crate::settings::rounds;
use crate::support::{Link, Quirks, Sandbox};

fn big(inputs: &Inputs) -> Vec<u8> {
    std::fs::read(inputs.directory.join("big")).unwrap()
}

/// `remote` is rclone's options and name for the object at `url`.
fn compare(store: &str, sandbox: Sandbox, url: &str, remote: &str) {
    let cold = ColdNode::start_in(sandbox);
    let rclone = |streams: usize| {
        let options = format!("--ignore-checksum --multi-thread-cutoff 1M --multi-thread-streams {streams}");
        cold.time(&format!("rclone -q copyto {options} {remote} big; test -s big"))
    };
    let trials = [1, 4, 8].map(|streams| (streams, rclone(streams).seconds));
    let (best, _) = trials.into_iter().min_by(|left, right| left.1.total_cmp(&right.1)).unwrap();
    let prefetch = format!("sidefs prefetch --files {url}");
    let [by_task, peer, ours] =
        medians(rounds(), [&|| cold.time(&read_through(url)), &|| rclone(best), &|| cold.time(&prefetch)]);
    print_peer(&format!("Cold 1 GiB from {store}: `rclone copyto --multi-thread-streams {best}`, no checksum"), peer);
    print_ratio("sidefs, into the cache", ours, peer, Target::Faster(1.0));
    print_ratio("sidefs, read through by a task", by_task, peer, Target::Faster(1.0));
}

pub fn google(inputs: &Inputs) {
    let server = Emulator::google().unwrap();
    let remote = format!("--gcs-anonymous --gcs-endpoint {}/storage/v1/ :gcs:public/big", server.endpoint);
    compare("fake-gcs-server", server.sandbox(), &server.put("public", "big", big(inputs)), &remote);
    server.delete("public", "big");
}

pub fn azure(inputs: &Inputs) {
    let server = Emulator::azure().unwrap();
    let remote = format!("--azureblob-sas-url {}/public :azureblob:public/big", server.endpoint);
    compare("Azurite", server.sandbox(), &server.put("public", "big", big(inputs)), &remote);
    server.delete("public", "big");
}

/// rclone knows no registries, so it is given the blob's own URL.
pub fn registry(inputs: &Inputs) {
    let (registry, content) = (Registry::start().unwrap(), big(inputs));
    registry.push("big", "v1", &[("big", &content)]);
    let remote = format!("--http-url http://{} :http:v2/big/blobs/{}", registry.address, digest(&content));
    drop(content);
    compare("a registry", Sandbox::new(), &format!("oci://{}/big:v1", registry.address), &remote);
}

/// rclone knows no hub either, so it is given the file's URL there.
pub fn hub(inputs: &Inputs) {
    let hub = Hub::with(Quirks { link: Some(Link::STORE), ..Quirks::default() });
    hub.commit("main", &[("big", &big(inputs))]);
    let remote = format!("--http-url {} :http:o/m/resolve/main/big", hub.origin.url(""));
    compare("a hub over STORE", hub.sandbox(), "hf://o/m/big", &remote);
}
