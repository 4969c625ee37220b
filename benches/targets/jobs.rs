//! One user's scheduler jobs on a machine without an administrator, each of which starts a node of its own.

use crate::measure::*;
use crate::settings::{rounds, start_node_in};
use crate::support::{Run, Sandbox, User};
use crate::{Inputs, JOB, without_passthrough};

const JOBS: usize = 4;
const RESET: &str =
    "for node in $(cut -d ' ' -f 2 /proc/mounts | sed -n 's|^\\(/tmp/sidefs-[0-9].*\\)/files$|\\1|p'); do
        sidefs unmount --force $node
    done; rm -rf own work; mkdir work";

pub fn together(inputs: &Inputs) {
    without_passthrough(|| {
        // Its node is not used, but it has the binary that is measured.
        let sandbox = start_node_in(Sandbox::owned_by(User::ALICE));
        let each_runs = |script: String| {
            let all = format!("cd work; seq {JOBS} | xargs -P {JOBS} -I@ bash -euc \"$SCRIPT\"");
            let (sandbox, cache) = (&sandbox, sandbox.path("own"));
            move || {
                settle();
                let mut command = sandbox.sh(&all);
                command.env("SCRIPT", &script).env("SIDEFS_CACHE_DIR", &cache).env_remove("SIDEFS_MOUNT");
                let sample = counted(&inputs.store, || drop(command.ok()));
                sandbox.sh(RESET).ok();
                sample
            }
        };
        sandbox.sh("mkdir work").ok();
        let url = |name| inputs.store.url(name);
        let pipe = format!("mkdir -p @/venv; cd @; curl -sf {} | igzip -dc | tar -xC venv; {JOB}", url("env.tgz"));
        let ours = |name| each_runs(format!("SLURM_JOB_ID=@ sidefs run --archives {}#venv -- {JOB}", url(name)));
        let [pipes, tgz, zip] = medians(rounds(), [&each_runs(pipe), &ours("env.tgz"), &ours("env.zip")]);
        print_peer(&format!("Cold ENV to JOB done in {JOBS} jobs at once: a pipe in each"), pipes);
        for (format, sample) in [("tgz", tgz), ("zip", zip)] {
            let copies = sample.traffic.unwrap().1 as f64 / inputs.size_of(&format!("env.{format}")) as f64;
            let result = format!("{:.2}x as fast; {copies:.2} copies", pipes.seconds / sample.seconds);
            let work = format!("**sidefs, {format}, a personal node in each**");
            print_row(&work, Some(sample), &result, Some(("1.05 copies", copies <= 1.05)));
        }
    });
}
