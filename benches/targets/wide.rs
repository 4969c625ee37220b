//! Inputs and links that sidefs was not tuned to, each beside the local disk and the best peers.

mod comparison;
mod trial;
mod ways;

use std::time::Duration;

use crate::measure::Target;
use crate::support::Link;
use crate::{Inputs, Section};
use comparison::{compare, print_growth};
use ways::*;

pub const SECTIONS: &[Section] = &[
    ("jdk", "trees/jdk jdk.{tgz,zip,squashfs,tgz.sidefs}", |inputs| each(inputs, &[JDK])),
    ("node-modules", "trees/node-modules node-modules.{tgz,zip,squashfs,tgz.sidefs}", |inputs| {
        each(inputs, &[NODE_MODULES])
    }),
    ("jars", "trees/jars", |inputs| each(inputs, &[JARS])),
    ("first-find", "trees/million million.{tgz,zip,squashfs,tgz.sidefs}", |inputs| each(inputs, &[FIRST_FIND])),
    ("million", "trees/million{,-tenth} million{,-tenth}.{tgz,zip} million.{squashfs,tgz.sidefs}", |inputs| {
        tenfold(inputs, "100,000 members", "million-tenth", MILLION)
    }),
    ("flat", "trees/flat{,-tenth} flat{,-tenth}.{tgz,zip} flat.squashfs", |inputs| {
        tenfold(inputs, "10,000 members in one directory", "flat-tenth", FLAT)
    }),
    ("entries", "trees/entries", |inputs| each(inputs, &[ENTRIES])),
    ("codecs", "trees/env env.tar.{zst,xz}", |inputs| each(inputs, CODECS)),
    ("model", "big read-mapped", |inputs| each(inputs, &[MODEL])),
    ("far", ENV_AND_BIG, |inputs| each(inputs, FAR)),
    ("unshaped", ENV_AND_BIG, |inputs| each(inputs, UNSHAPED)),
    ("small-scratch", "", |inputs| with_rootless_nodes(inputs, &[SMALL_SCRATCH])),
    ("rootless", "trees/env env.{tgz,zip} big", |inputs| with_rootless_nodes(inputs, ROOTLESS)),
];

const ENV_AND_BIG: &str = "trees/env env.{tgz,zip,squashfs,tgz.sidefs} big";

#[derive(Clone, Copy, PartialEq)]
enum Passes {
    Cold,
    Warm,
    Both,
}

#[derive(Clone, Copy)]
struct Case {
    title: &'static str,
    /// Its name among the inputs, without an extension.
    input: &'static str,
    /// A script for the task's directory. It must print something that depends on what it read.
    work: &'static str,
    ways: &'static [Way],
    link: Option<Link>,
    passes: Passes,
    goal: Option<Goal>,
}

/// What sidefs's cold pass must reach. Without one, it is only shown beside the fastest peer.
#[derive(Clone, Copy)]
struct Goal {
    peer: Way,
    time: Target,
    /// The most requests for each file that the origin has.
    requests_each: Option<f64>,
}

const fn case(title: &'static str, input: &'static str, ways: &'static [Way], work: &'static str) -> Case {
    Case { title, input, work, ways, link: Some(Link::STORE), passes: Passes::Both, goal: None }
}

impl Case {
    const fn only_cold(self, title: &'static str, link: Option<Link>) -> Self {
        Self { title, link, passes: Passes::Cold, ..self }
    }
}

const ARCHIVE_WAYS: &[Way] = &[LOCAL_TREE, PIPE, UNZIP, SQUASHFUSE, FUSE_ZIP, RATARMOUNT, TGZ, ZIP, INDEXED];
const CROWDED_WAYS: &[Way] = &[LOCAL_TREE, PIPE, SQUASHFUSE, FUSE_ZIP, TGZ, ZIP];

const JDK: Case = case(
    "a JDK compiles and runs a class",
    "jdk",
    ARCHIVE_WAYS,
    "echo 'class A { public static void main(String[] a) { System.out.println(Runtime.version()); } }' > A.java
    data/bin/javac A.java; data/bin/java A",
);

const NODE_MODULES: Case = case(
    "Node.js loads TypeScript, ESLint, webpack and Jest",
    "node-modules",
    ARCHIVE_WAYS,
    "cd data; node -p \"[require('typescript').transpile('let a: number = 1'), require('webpack').Compiler.name,
        new (require('eslint').Linter)().verify('a', {rules: {semi: 2}})[0].message, require('jest').getVersion()]\"",
);

const JARS: Case = case(
    "Java loads every class of 300 small jars",
    "jars",
    &[LOCAL_FILES, CURL, RCLONE_COPY, RCLONE_MOUNT, LIBJARS],
    "java -Xss64m -cp $(seq -s : -f %g.jar 0 299) p0.C0",
);

/// Lists every member, and reads one in a thousand.
const SURVEY: &str = "find data/ -type f -name '*777' -exec cat {} + | sort | cksum";
const MILLION: Case =
    case("a million members", "million", &[LOCAL_TREE, PIPE, SQUASHFUSE, FUSE_ZIP, TGZ, ZIP, INDEXED], SURVEY);
const FIRST_FIND: Case = Case {
    passes: Passes::Cold,
    goal: Some(Goal { peer: SQUASHFUSE, time: Target::Within(1.5), requests_each: None }),
    ..case("the first `find` in a million members", "million", &[LOCAL_TREE, SQUASHFUSE, TGZ, ZIP, INDEXED], SURVEY)
};
const FLAT: Case = case("100,000 members in one directory", "flat", CROWDED_WAYS, SURVEY);

const ENTRIES: Case = Case {
    goal: Some(Goal { peer: CURL, time: Target::Within(2.5), requests_each: Some(3.0) }),
    ..case(
        "1,000 files of 1 KiB as separate entries",
        "entries",
        &[LOCAL_FILES, CURL, RCLONE_COPY, RCLONE_MOUNT, FILES],
        "cat f??? | cksum",
    )
};

const MODEL: Case = case(
    "four processes read a mapped 1 GiB file at random",
    "big",
    &[LOCAL_FILES, RCLONE_COPY, RCLONE_MOUNT, FILES],
    "seq 4 | xargs -P 4 -n 1 \"$INPUTS/read-mapped\" big | sort",
);

const ENV: Case = case(
    "ENV to JOB done",
    "env",
    &[LOCAL_TREE, PIPE, SQUASHFUSE, TGZ, ZIP, INDEXED],
    "data/bin/python -Bc 'import numpy, pandas; print(numpy.__version__, pandas.__version__)'",
);
const BIG: Case = case("`cksum` of a 1 GiB file", "big", &[LOCAL_FILES, RCLONE_COPY, FILES], "cksum big");

const CODECS: &[Case] = &[
    Case { ways: &[LOCAL_TREE, ZSTD_PIPE, ZST], ..ENV }.only_cold("ENV as tar.zst to JOB done", ENV.link),
    Case { ways: &[LOCAL_TREE, XZ_PIPE, XZ], ..ENV }.only_cold("ENV as tar.xz to JOB done", ENV.link),
];

const FAR_LINK: Option<Link> = Some(Link { first_byte: Duration::from_millis(100), ..Link::STORE });
const FAR: &[Case] =
    &[ENV.only_cold("ENV to JOB done, 100 ms away", FAR_LINK), BIG.only_cold("a 1 GiB file, 100 ms away", FAR_LINK)];

const UNSHAPED: &[Case] = &[
    ENV.only_cold("ENV to JOB done, unshaped", None),
    Case { ways: &[LOCAL_FILES, CURL, RCLONE_COPY, FILES], ..BIG }.only_cold("a 1 GiB file, unshaped", None),
];

const SMALL_SCRATCH: Case = Case {
    passes: Passes::Warm,
    ..case(
        "5,000 small scratch files are written, read and removed",
        "",
        &[LOCAL_SCRATCH, RCLONE_SCRATCH, SCRATCH, SCRATCH.rootless()],
        "mkdir d; seq 500000 | split -l 100 -a 3 - d/; cat d/* | cksum; rm -r d",
    )
};

const ROOTLESS_ENV: Case = Case { ways: &[LOCAL_TREE, PIPE, TGZ.rootless(), ZIP.rootless()], ..ENV };
const ROOTLESS: &[Case] = &[
    Case {
        goal: Some(Goal { peer: PIPE, time: Target::Faster(2.2), requests_each: None }),
        passes: Passes::Cold,
        ..ROOTLESS_ENV
    },
    Case {
        title: "`cksum` of every member of ENV",
        work: "find data/ -type f -exec cksum {} + | sort | cksum",
        ..ROOTLESS_ENV
    },
    Case { ways: &[LOCAL_FILES, RCLONE_COPY, FILES.rootless()], passes: Passes::Cold, ..BIG },
];

fn each(inputs: &Inputs, cases: &[Case]) {
    for case in cases {
        compare(inputs, case);
    }
}

fn tenfold(inputs: &Inputs, title: &'static str, input: &'static str, whole: Case) {
    let tenth = Case { title, input, ways: &[LOCAL_TREE, TGZ, ZIP], ..whole };
    print_growth(&compare(inputs, &tenth), &compare(inputs, &whole));
}

fn with_rootless_nodes(inputs: &Inputs, cases: &[Case]) {
    crate::without_passthrough(|| each(inputs, cases));
}
