//! Running all the ways of a case in turn, and printing them beside each other.

use std::path::Path;

use super::trial::{Stage, Trial, limit_seconds};
use super::ways::{Kind, Way};
use super::{Case, Goal, Passes};
use crate::Inputs;
use crate::measure::*;
use crate::settings::{all_peers, rounds};
use crate::support::{Origin, Quirks};

/// A way whose first cold pass takes longer than this is not run again.
const SLOW_SECONDS: f64 = 3.0;

/// All the trials of one way.
pub struct Record {
    way: Way,
    trials: Vec<Trial>,
}

impl Record {
    fn is_slow(&self) -> bool {
        self.trials.iter().any(|trial| trial.cold.is_none_or(|cold| cold.seconds > SLOW_SECONDS))
    }

    fn cold(&self) -> Option<Sample> {
        median(self.trials.iter().filter_map(|trial| trial.cold).collect())
    }

    fn warm(&self) -> Option<Sample> {
        median(self.trials.iter().filter_map(|trial| trial.warm).collect())
    }

    fn peak_mib(&self) -> Option<f64> {
        self.trials.iter().filter_map(|trial| trial.peak_mib).reduce(f64::max)
    }

    fn print(&self, heading: &str, sample: Option<Sample>, remark: Option<String>, target: Option<(&str, bool)>) {
        let label = match self.way.kind {
            Kind::Local => format!("{heading}: {}", self.way.label),
            Kind::Copy | Kind::Mount => self.way.label.to_owned(),
            Kind::Sidefs => format!("**{}**", self.way.label),
            Kind::Rootless => format!("**{}, rootless**", self.way.label),
        };
        let runs = match sample {
            None => Some(format!("stopped after {} s", limit_seconds(self.way))),
            Some(_) => (self.trials.len() == 1 && rounds() > 1).then(|| "one run".to_owned()),
        };
        print_row(&label, sample, &[remark, runs].into_iter().flatten().collect::<Vec<_>>().join("; "), target);
    }
}

/// An origin with only this input's archives, or else its files, because rclone looks at all that it is shown.
fn origin_for(inputs: &Path, case: &Case) -> Origin {
    let origin = Origin::with(Quirks { link: case.link, lists_files: true, ..Quirks::default() });
    let list = |directory: &Path| directory.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = list(inputs).filter(|path| path.file_prefix().is_some_and(|it| it == case.input)).collect();
    if files.is_empty() && !case.input.is_empty() {
        files.extend(list(&inputs.join("trees").join(case.input)));
    }
    for file in files {
        std::os::unix::fs::symlink(&file, origin.path("").join(file.file_name().unwrap())).unwrap();
    }
    origin
}

/// Whether a way is run. The local disk always is, and without a goal any peer may turn out to be the fastest.
fn is_wanted(way: &Way, case: &Case) -> bool {
    all_peers() || way.is_ours() || way.kind == Kind::Local || case.goal.is_none_or(|goal| goal.peer.label == way.label)
}

fn run(inputs: &Inputs, case: &Case) -> Vec<Record> {
    assert!(case.ways[0].kind == Kind::Local, "the local disk comes first, to give the right output");
    let origin = origin_for(&inputs.directory, case);
    let names = origin.path("").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let mut urls: Vec<String> = names.map(|name| origin.url(name.to_str().unwrap())).collect();
    urls.sort();
    let variables = vec![
        ("NAME", case.input.to_owned()),
        ("ROOT", origin.url("")),
        ("URLS", urls.join(",")),
        ("SERVED", origin.path("").display().to_string()),
        ("INPUTS", inputs.directory.display().to_string()),
    ];
    let stage = Stage { case, origin: &origin, variables, right_output: Default::default() };
    let mut records: Vec<Record> =
        case.ways.iter().filter(|way| is_wanted(way, case)).map(|&way| Record { way, trials: Vec::new() }).collect();
    for _ in 0..rounds() {
        for record in records.iter_mut().filter(|record| !record.is_slow()) {
            record.trials.push(stage.run(record.way));
        }
    }
    records
}

/// Cold, sidefs is held against the peer of the case's goal, or else the fastest; warm, against the local disk.
pub fn compare(inputs: &Inputs, case: &Case) -> Vec<Record> {
    let records = run(inputs, case);
    let remark = |record: &Record, ours: Option<Sample>, reference: Option<Sample>, name: &str| {
        let ratio = ours?.seconds / reference?.seconds;
        record.way.is_ours().then(|| format!("{ratio:.2}x the time of {name}"))
    };
    if case.passes != Passes::Warm {
        let peers = records.iter().filter(|record| matches!(record.way.kind, Kind::Copy | Kind::Mount));
        let best = peers.filter_map(Record::cold).min_by(|left, right| left.seconds.total_cmp(&right.seconds));
        for record in &records {
            let heading = format!("Cold, {}", case.title);
            match case.goal.filter(|_| record.way.is_ours()) {
                Some(goal) => print_against(goal, record, &records, inputs.names_in(case.input).len()),
                None => {
                    record.print(&heading, record.cold(), remark(record, record.cold(), best, "the best peer"), None)
                }
            }
        }
    }
    if case.passes != Passes::Cold {
        for record in records.iter().filter(|record| record.way.kind != Kind::Copy) {
            if case.passes == Passes::Warm || record.cold().is_some() {
                let remark = remark(record, record.warm(), records[0].warm(), "the local disk");
                record.print(&format!("Warm, {}", case.title), record.warm(), remark, None);
            }
        }
    }
    records
}

fn print_against(goal: Goal, ours: &Record, all: &[Record], files: usize) {
    let peer = all.iter().find(|record| record.way.label == goal.peer.label).and_then(Record::cold);
    let judged = ours.cold().zip(peer).map(|(ours, peer)| goal.time.judge(ours, peer));
    let (result, target, met) = judged.unwrap_or_else(|| ("no ratio".to_owned(), "a ratio".to_owned(), false));
    ours.print("", ours.cold(), Some(format!("{result}, against {}", goal.peer.label)), Some((&target, met)));
    if let Some((most, (requests, _))) = goal.requests_each.zip(ours.cold().and_then(|sample| sample.traffic)) {
        print_requests_each(requests, files, most);
    }
}

/// What ten times the input costs in each of sidefs's ways.
pub fn print_growth(tenth: &[Record], whole: &[Record]) {
    type Measure = fn(&Record) -> Option<f64>;
    let measures: [(&str, &str, Measure); 3] = [
        ("cold time", "s", |record| Some(record.cold()?.seconds)),
        ("warm time", "s", |record| Some(record.warm()?.seconds)),
        ("peak memory", "MiB", Record::peak_mib),
    ];
    for small in tenth.iter().filter(|record| record.way.is_ours()) {
        let large = whole.iter().find(|record| record.way.label == small.way.label).unwrap();
        for (name, unit, measure) in measures {
            let (result, met) = match measure(small).zip(measure(large)) {
                Some((from, to)) => (format!("{:.1}x, {from:.2} to {to:.2} {unit}", to / from), to <= 10.0 * from),
                None => ("stopped at the time limit".to_owned(), false),
            };
            let work = format!("**Ten times the members: {}, {name}**", small.way.label);
            print_row(&work, None, &result, Some(("10x", met)));
        }
    }
}
