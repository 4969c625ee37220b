//! A second pass, beside the same work on the local disk.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::measure::*;
use crate::settings::{rounds, start_node, start_node_in};
use crate::support::{Node, Run, Sandbox, User};
use crate::{Inputs, JOB, without_passthrough};

fn read_all(path: &Path, buffer: &mut [u8]) {
    let mut file = File::open(path).unwrap();
    while file.read(buffer).unwrap() > 0 {}
}

pub fn environment(inputs: &Inputs) {
    environment_on(&start_node(), inputs, [1.05, 1.1]);
}

pub fn whole_file(inputs: &Inputs) {
    whole_file_on(&start_node(), inputs, 1.1);
}

pub fn rootless(inputs: &Inputs) {
    without_passthrough(|| {
        let start = || start_node_in(Sandbox::owned_by(User::ALICE));
        environment_on(&start(), inputs, [1.15]);
        whole_file_on(&start(), inputs, 1.15);
    });
}

/// Each contender is a directory in which `venv` is the environment. `targets` are for JOB, and then for a read of every
/// member, which is left out if it has none.
fn environment_on<const N: usize>(node: &Node, inputs: &Inputs, targets: [f64; N]) {
    let local = node.path("local");
    // The local copy is laid out as YARN's is, behind a symlink to a path as deep as ours.
    let (archive, copy) = (inputs.store.url("env.tgz"), node.path("yarn/nm-local-dir/filecache/10/env.tgz"));
    node.sh(&format!("mkdir -p local {0}; curl -sf {archive} | tar -xzC {0}; ln -s {0} local/venv", copy.display()))
        .ok();
    let [tgz, zip] = ["tgz", "zip"].map(|format| {
        node.create(&format!("--fetch eager --archives {}#venv", inputs.store.url(&format!("env.{format}"))))
    });
    let files = walkdir::WalkDir::new(&copy).into_iter().map(Result::unwrap).filter(|it| it.file_type().is_file());
    let members: Vec<PathBuf> =
        files.map(|it| Path::new("venv").join(it.path().strip_prefix(&copy).unwrap())).collect();

    let job = |directory: &Path| {
        timed(|| drop(node.sh(&format!("cd {}; {JOB}", directory.display())).env("PYTHONDONTWRITEBYTECODE", "1").ok()))
    };
    let every_member = |directory: &Path| {
        let (previous, mut buffer) = (std::env::current_dir().unwrap(), vec![0; 128 << 10]);
        std::env::set_current_dir(directory).unwrap();
        let sample = timed(|| members.iter().for_each(|member| read_all(member, &mut buffer)));
        std::env::set_current_dir(previous).unwrap();
        sample
    };
    let works = [("JOB", &job as &dyn Fn(&Path) -> Sample), ("open and read of every member", &every_member)];
    for ((name, work), most) in works.into_iter().zip(targets) {
        let contenders: [&dyn Fn() -> Sample; 3] = [&|| work(&local), &|| work(&tgz), &|| work(&zip)];
        medians(1, contenders);
        settle();
        let [disk, ours_tgz, ours_zip] = medians(3 * rounds(), contenders);
        print_peer(&format!("Warm {name}: local disk"), disk);
        print_ratio("sidefs, tgz", ours_tgz, disk, Target::Within(most));
        print_ratio("sidefs, zip", ours_zip, disk, Target::Within(most));
    }
    print_memory(node.peak_mib(), 300.0);
}

fn whole_file_on(node: &Node, inputs: &Inputs, most: f64) {
    node.sh(&format!("curl -sfO {}", inputs.store.url("big"))).ok();
    let workdir = node.create(&format!("--fetch eager --files {}", inputs.store.url("big")));
    settle();
    // A rootless node lets only its owner in.
    let read = |path: PathBuf| timed(|| drop(node.sh(&format!("dd if={} of=/dev/null bs=1M", path.display())).ok()));
    let [disk, ours] = medians(3 * rounds(), [&|| read(node.path("big")), &|| read(workdir.join("big"))]);
    print_peer("Warm 1 GiB read: local disk", disk);
    print_ratio("sidefs", ours, disk, Target::Within(most));
}
