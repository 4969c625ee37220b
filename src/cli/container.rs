//! `sidefs container`, and the making of a container for `run`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::arguments::{self, Owner, Resources};
use super::output::{self, Destination};
use super::{links, progress, terminal, verdict};
use crate::container::environment::{self, Environment};
use crate::container::{ContainerView, Ending, Job, Leftovers};
use crate::control::{self, Answer, Client, Request};
use crate::error::{Cause, During, Result};
use crate::fs::Area;
use crate::tree::Follow;
use crate::{text, users};

impl arguments::Leftovers {
    fn policy(&self) -> Leftovers {
        match self {
            Self { discard: true, .. } => Leftovers::Discard,
            Self { output: Some(_), .. } => Leftovers::Keep,
            _ => Leftovers::Refuse,
        }
    }

    /// `properties` are the job's own Hadoop properties.
    pub fn destination(&self, client: &Client, properties: &BTreeMap<String, String>) -> Result<Option<Destination>> {
        self.output.as_ref().map(|value| Destination::parse(client, value.as_os_str(), properties)).transpose()
    }
}

/// With `watch`, the container ends when this process does.
pub fn create(
    client: &Client,
    id: Option<String>,
    resources: &Resources,
    owner: &Owner,
    link_into: Option<&Path>,
    watch: bool,
) -> Result<ContainerView> {
    create_for(client, id, resources.job(owner)?, link_into, watch)
}

pub fn create_for(
    client: &Client,
    id: Option<String>,
    (job, owner): (Job, control::Owner),
    link_into: Option<&Path>,
    watch: bool,
) -> Result<ContainerView> {
    let plan = |directory| {
        let account = owner.user.as_deref().map(users::find).transpose()?;
        links::plan(directory, &job, account.map_or(Follow::Any, |account| Follow::on_behalf_of(account.uid)))
    };
    let link_into = link_into.map(plan).transpose()?;
    let id = id.map_or_else(text::random_id::<5>, Ok)?;
    let token = text::random_id::<8>()?;
    let container: ContainerView =
        progress::ask(client, &Request::Create { id, token, job, owner, link_into, watch })?.value;
    links::add(&container).inspect_err(|_| {
        links::remove(&container);
        let _ = end(client, &container.id, Some(&container.token), Leftovers::Discard);
    })?;
    Ok(container)
}

/// Calls `create` with an id that a scheduler chose. Anyone can foresee such an id and take it first, so if it is
/// taken, `create` is called again with a random suffix.
pub fn with_free_id<T>(id: &str, create: impl Fn(String) -> Result<T>) -> Result<T> {
    match create(id.to_owned()) {
        Err(fault) if fault == crate::container::taken(id) => create(format!("{id}-{}", text::random_id::<5>()?)),
        created => created,
    }
}

pub fn create_and_print(
    client: &Client,
    id: Option<String>,
    resources: &Resources,
    owner: &Owner,
    link_into: Option<&Path>,
) -> Result<()> {
    terminal::print(create(client, id, resources, owner, link_into, false)?.workdir.as_os_str().as_bytes())
}

pub fn rebind(
    client: &Client,
    id: &str,
    resources: &Resources,
    app: Option<String>,
    leftovers: &arguments::Leftovers,
) -> Result<()> {
    let ((job, owner), view) = (resources.job(&Owner { app, user: None })?, Request::view(id));
    let before: ContainerView = client.ask(&view)?;
    let output = leftovers.destination(client, &owner.properties)?;
    output.iter().try_for_each(|output| output::check(client, &before, output))?;
    let link_into = links::plan_again(&before, &job)?;
    let request = Request::Rebind { id: id.to_owned(), job, owner, link_into, leftovers: leftovers.policy() };
    let answer = progress::ask::<Ending>(client, &request)?;
    links::remove(&before);
    let linked = links::add(&client.ask(&view)?);
    match &output {
        Some(output) => output::deliver_to(client, &answer.value, answer.descriptor, output).and(linked),
        None => linked,
    }
}

pub fn remove(client: &Client, id: &str, leftovers: &arguments::Leftovers) -> Result<()> {
    let container: ContainerView = client.ask(&Request::view(id))?;
    let output = leftovers.destination(client, &BTreeMap::new())?;
    if let Some(output) = &output {
        output.check_outside(&container.workdir).during(|| output.cannot_move())?;
        output::check(client, &container, output)?;
    }
    let answer = end_for_delivery(client, id, Some(&container.token), leftovers.policy())?;
    links::remove(&container);
    match answer.zip(output) {
        Some((answer, output)) => output::deliver_to(client, &answer.value, answer.descriptor, &output),
        None => Ok(()),
    }
}

/// Ends a container. Returns `None` if someone else has just removed it, or a server that died before it could answer.
pub fn end(client: &Client, id: &str, token: Option<&str>, leftovers: Leftovers) -> Result<Option<Answer<Ending>>> {
    match client.ask_fully(&Request::End { id: id.to_owned(), token: token.map(str::to_owned), leftovers }, None) {
        Err(fault) if fault.cause == Cause::Missing => Ok(None),
        answer => answer.map(Some),
    }
}

/// As [`end`], for a container whose verdict nobody has asked for.
pub fn end_for_delivery(
    client: &Client,
    id: &str,
    token: Option<&str>,
    leftovers: Leftovers,
) -> Result<Option<Answer<Ending>>> {
    let workdir = client.directory.join(Area::Containers.to_string()).join(id);
    let loss = (leftovers == Leftovers::Keep).then(|| verdict::ask_workdir(&workdir)).flatten();
    let mut answer = end(client, id, token, leftovers)?;
    if let Some((answer, loss)) = answer.as_mut().zip(loss) {
        answer.value.loss.get_or_insert(loss);
    }
    Ok(answer)
}

pub fn environment_of(container: &ContainerView) -> Vec<(String, OsString)> {
    let Environment { variables, omitted } = environment::of(container);
    if !omitted.is_empty() {
        terminal::warning(&format!("Too long for a variable, and so not set: {}", omitted.join(", ")));
    }
    variables
}

pub fn print_environment(client: &Client, id: String) -> Result<()> {
    for (name, value) in environment_of(&client.ask(&Request::view(id))?) {
        terminal::print([name.as_bytes(), b"=", &terminal::shell_word(value.as_bytes())].concat())?;
    }
    Ok(())
}
