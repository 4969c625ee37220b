//! A Bash script in a container, which the test can watch and hold back.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use super::cluster::Cluster;
use super::master::{Application, Container, Launch, Resource};

pub struct Task<'a> {
    cluster: &'a Cluster,
    /// With an extension: the script, its standard output, and the two marks of `pause`.
    path: PathBuf,
    pub launch: Launch,
}

impl<'a> Task<'a> {
    /// The script may call `pause`, which returns after [`Self::resume`].
    pub fn new(cluster: &'a Cluster, script: &str, resources: &[Resource]) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let path = cluster.node_manager_path(&format!("task-{}", COUNT.fetch_add(1, Ordering::Relaxed)));
        let stem = path.display();
        let pause = format!("pause() {{ touch {stem}.paused; until [ -e {stem}.resumed ]; do sleep 0.1; done; }}");
        fs::write(path.with_extension("sh"), format!("{pause}\n{script}\n")).unwrap();
        let launch = Launch::new(&format!("exec bash {stem}.sh > {stem}.out 2> <LOG_DIR>/stderr"), resources);
        Self { cluster, path, launch }
    }

    /// Its output, after it has ended well.
    #[track_caller]
    pub fn run(&self, application: &Application) -> String {
        application.start(&self.launch).exits(0, &[]);
        self.output()
    }

    #[track_caller]
    pub fn run_until_paused<'b>(&self, application: &'b Application) -> Container<'b> {
        let container = application.start(&self.launch);
        self.cluster.wait_until("the task pauses", || self.path.with_extension("paused").exists());
        container
    }

    pub fn resume(&self) {
        fs::write(self.path.with_extension("resumed"), "").unwrap();
    }

    pub fn output(&self) -> String {
        fs::read_to_string(self.path.with_extension("out")).unwrap_or_default()
    }

    pub fn without_sidefs(self) -> Self {
        Self { launch: self.launch.without_sidefs(), ..self }
    }
}
