//! Cached reads, while other users keep the link and the processors busy with cold fetches.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::measure::*;
use crate::settings::{rounds, start_node};
use crate::support::{Link, Node, Origin, Run, User, eventually};
use crate::{Inputs, JOB};

/// The load counts as under way once the origin has sent so many bytes.
const RAMP_BYTES: u64 = 64 << 20;

pub fn cached_reads(inputs: &Inputs) {
    let (node, origin, names) = (start_node(), inputs.over(Link::NEAR), inputs.names_in("entries"));
    let urls: Vec<String> = names.iter().map(|name| origin.url(&format!("trees/entries/{name}"))).collect();
    let workdir =
        node.create(&format!("--fetch eager --files {} --archives {}#venv", urls.join(","), origin.url("env.tgz")));
    let local = node.path("local");
    let trees = inputs.directory.join("trees");
    node.sh(&format!("cp -r {0}/entries local; ln -s {0}/env local/venv", trees.display())).ok();
    let files = |directory: &Path| {
        timed(|| names.iter().for_each(|name| assert_eq!(std::fs::read(directory.join(name)).unwrap().len(), 1024)))
    };
    let job =
        |directory: &Path| timed(|| drop(node.sh(JOB).env("PYTHONDONTWRITEBYTECODE", "1").current_dir(directory).ok()));
    let all = |rounds| medians(rounds, [&|| files(&workdir), &|| job(&workdir), &|| files(&local), &|| job(&local)]);
    all(1);
    settle();
    let (idle, busy) = (all(5 * rounds()), under_load(&node, &origin, || all(5 * rounds())));
    for (index, work) in ["Opening and reading 1,000 cached files", "Warm JOB"].into_iter().enumerate() {
        print_peer(&format!("{work}: sidefs, on an idle node"), idle[index]);
        print_ratio("The same while two other users fetch and unpack", busy[index], idle[index], Target::Within(2.0));
        // The load includes the origin, which takes processors from any reader.
        let slowing = format!("{:.2}x its idle time", busy[index + 2].seconds / idle[index + 2].seconds);
        print_row("The local disk under that load", Some(busy[index + 2]), &slowing, None);
    }
    print_memory(node.peak_mib(), 300.0);
}

/// Runs `work` while each of two users fetches a file and a tarball again and again, each time as a new application.
fn under_load<T>(node: &Node, origin: &Origin, work: impl FnOnce() -> T) -> T {
    let (done, before) = (&AtomicBool::new(false), origin.bytes_sent());
    std::thread::scope(|scope| {
        for user in [User::ALICE, User::BOB] {
            for (option, name) in [("--archives", "env.tgz"), ("--files", "env.zip")] {
                let url = origin.url(name);
                let script = format!("sidefs run --visibility application --fetch eager {option} {url} -- true");
                scope.spawn(move || {
                    while !done.load(SeqCst) {
                        node.sh_as(user, &script).ok();
                    }
                });
            }
        }
        let _stop = SetOnDrop(done);
        eventually("the other users fetch", || origin.bytes_sent() > before + RAMP_BYTES);
        work()
    })
}

/// Ends the load even if the measurement panics, since the scope would otherwise wait for it for ever.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
