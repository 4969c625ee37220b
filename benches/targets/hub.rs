//! A real model from a local mirror of the Hugging Face Hub, beside `snapshot_download`.

use std::path::Path;

use crate::Inputs;
use crate::cold_node::ColdNode;
use crate::hub_mock::{Hub, PYTHON};
use crate::measure::*;
use crate::settings::rounds;
use crate::support::{Link, Quirks, Run};

/// It downloads the model first if its argument is no directory.
const PROGRAM: &str = r#"
import os, sys
from huggingface_hub import snapshot_download
from transformers import AutoModel, AutoTokenizer

path = sys.argv[1] if os.path.isdir(sys.argv[1]) else snapshot_download(sys.argv[1], cache_dir="downloads")
model, tokenizer = AutoModel.from_pretrained(path), AutoTokenizer.from_pretrained(path)
print(model(**tokenizer("A cold start", return_tensors="pt")).last_hidden_state[0, 0, 0], flush=True)
os._exit(0)
"#;

fn mirror_of(model: &Path) -> Hub {
    let hub = Hub::with(Quirks { link: Some(Link::STORE), ..Quirks::default() });
    let files = walkdir::WalkDir::new(model).into_iter().map(Result::unwrap).filter(|it| it.file_type().is_file());
    let name = |path: &Path| path.strip_prefix(model).unwrap().to_str().unwrap().to_owned();
    let files: Vec<_> = files.map(|it| (name(it.path()), std::fs::read(it.path()).unwrap())).collect();
    hub.commit("main", &files.iter().map(|(name, content)| (&**name, &**content)).collect::<Vec<_>>());
    hub
}

pub fn model(inputs: &Inputs) {
    let local = inputs.directory.join("trees/hub-model");
    let hub = mirror_of(&local);
    let mut sandbox = hub.sandbox();
    sandbox.environment.push(("HF_HUB_DISABLE_TELEMETRY".into(), "1".into()));
    sandbox.write("embed.py", PROGRAM);
    let cold = ColdNode::start_in(sandbox);
    let embed = |model: &str| format!("{PYTHON} $HOME/embed.py {model}");
    let shipped = |options: &str| format!("sidefs run {options} --files hf://o/m#model -- {}", embed("model"));
    let (lazy, early, copied) = (shipped(""), shipped("--fetch background"), embed("o/m"));
    let time = |script: &str| cold.count(&hub.store, script);
    let [peer, ours, ours_early] = medians(rounds(), [&|| time(&copied), &|| time(&lazy), &|| time(&early)]);
    print_peer("Cold all-mpnet-base-v2 to its first output: `snapshot_download`", peer);
    print_ratio("sidefs", ours, peer, Target::Faster(1.5));
    print_ratio("sidefs, `--fetch background`", ours_early, peer, Target::Faster(1.5));

    cold.renew();
    let (from_disk, time) = (embed(local.to_str().unwrap()), |script: &str| timed(|| drop(cold.node.sh(script).ok())));
    let contenders: [&dyn Fn() -> Sample; 2] = [&|| time(&from_disk), &|| time(&lazy)];
    medians(1, contenders);
    settle();
    let [disk, ours] = medians(rounds(), contenders);
    print_peer("The same, warm: local disk", disk);
    print_ratio("sidefs", ours, disk, Target::Within(1.1));
}
