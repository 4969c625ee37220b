//! Man pages and shell completions, for packages.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::{Generator, Shell};

use super::arguments::Arguments;
use crate::error::{During, Result};

/// Where each shell looks under `/usr/share`.
const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "sidefs"),
    (Shell::Zsh, "zsh/vendor-completions", "_sidefs"),
    (Shell::Fish, "fish/vendor_completions.d", "sidefs.fish"),
];

/// Lays `directory` out as `/usr/share` is.
pub fn write(directory: &Path) -> Result<()> {
    let pages = directory.join("man/man1");
    fs_err::create_dir_all(&pages)?;
    clap_mangen::generate_to(Arguments::command(), &pages).during(|| format!("Cannot write `{}`", pages.display()))?;

    let mut command = Arguments::command().bin_name("sidefs");
    command.build();
    for (shell, folder, name) in COMPLETIONS {
        let folder = directory.join(folder);
        fs_err::create_dir_all(&folder)?;
        shell.try_generate(&command, &mut fs_err::File::create(folder.join(name))?)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn the_commented_config_shows_the_true_defaults() {
        let lines = include_str!("../../mount-helpers/config.toml").lines();
        let defaults: Vec<&str> = lines
            .filter_map(|line| line.strip_prefix('#'))
            .filter(|line| line.starts_with(char::is_alphabetic))
            .collect();
        assert!(!defaults.is_empty());
        let shown: Config = toml::from_str(&defaults.join("\n")).unwrap();
        assert_eq!(format!("{shown:?}"), format!("{:?}", Config::default()));
    }
}
