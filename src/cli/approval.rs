//! Implements `lockkeeper approval`, with which a person reads and answers cards in a terminal.

mod card;
mod source;

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{IsTerminal, stdin},
    path::{Path, PathBuf},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context as _, Result, bail};
use clap::{Args, Subcommand};
use lockkeeper_broker::Choice;
use lockkeeper_policy::{ApprovalKind, CallStatus, HostAccess};
use rustix::{
    event::{PollFd, PollFlags, poll},
    termios::{QueueSelector, tcflush},
};
use serde_json::Value;

use self::source::{Found, Sources};
use super::{
    Context, bad_input,
    output::{Column, say, say_json},
};

const COLUMNS: [Column; 6] = [
    ("id", "/id"),
    ("kind", "/kind"),
    ("wants to", "/card/title"),
    ("url", "/url"),
    ("session", "/session"),
    ("expires", "/card/expires_at"),
];
const LOOK_EVERY: Duration = Duration::from_millis(500);

#[derive(Args)]
#[command(after_help = "\
The cards of every `lockkeeper run` on this data folder are found by themselves. For a server's cards, put the
person's own token in LOCKKEEPER_KEY, or give --person with a service key or the operator's.")]
pub struct ApprovalArgs {
    #[command(subcommand)]
    command: ApprovalCommand,
    /// Also act for this person at the server
    #[arg(long, global = true, value_name = "ID", env = "LOCKKEEPER_PERSON", hide_env_values = true)]
    person: Option<String>,
    #[command(flatten)]
    context: Context,
}

#[derive(Subcommand)]
enum ApprovalCommand {
    /// List the cards that wait
    List,
    /// Show a card whole
    Show {
        /// The card's id or its link
        id: String,
        /// Write its attachments into this folder
        #[arg(long, value_name = "FOLDER")]
        save: Option<PathBuf>,
    },
    /// Show a card and approve it. At a terminal you are asked to confirm
    Approve {
        /// The card's id or its link
        id: String,
        /// For a host: downloads or all [default: downloads]
        #[arg(long)]
        access: Option<HostAccess>,
        /// Do not ask to confirm
        #[arg(long, short)]
        yes: bool,
    },
    /// Reject a card, or take back a host or an approval that has not been used
    Reject {
        /// The card's id or its link
        id: String,
    },
    /// Show each card as it comes. At a terminal you are asked to answer it
    Watch,
}

/// A decision, with the access that it gives to a host.
type Answer = (Choice, Option<HostAccess>);

pub fn run(ApprovalArgs { command, person, context }: ApprovalArgs) -> Result<()> {
    let mut sources = Sources::open(&context, person)?;
    match command {
        ApprovalCommand::List => {
            let item = |found: Found| if context.json { found.json } else { with_url(found) };
            let waiting = Vec::from_iter(sources.waiting()?.into_iter().map(item));
            context.print_list(&waiting, &COLUMNS, &format!("Nothing waits.{}", sources.advice()))
        }
        ApprovalCommand::Show { id, save } => {
            let found = sources.find(&id)?;
            if context.json { say_json(&found.json) } else { card::print(&found.approval) }?;
            save.map_or(Ok(()), |folder| save_attachments(&sources, &found, &folder))
        }
        ApprovalCommand::Approve { id, access, yes } => {
            let found = sources.find(&id)?;
            let must_confirm = stdin().is_terminal() && !yes;
            if must_confirm || !context.json {
                card::print(&found.approval)?;
            }
            let is_open = found.approval.status == CallStatus::PendingApproval || access.is_some();
            let answer = if must_confirm && is_open {
                ask(&mut sources, &found, access)?
            } else {
                Some((Choice::Approve, access))
            };
            send(&context, &mut sources, &found, answer.context("you have not answered")?)
        }
        ApprovalCommand::Reject { id } => {
            let found = sources.find(&id)?;
            send(&context, &mut sources, &found, (Choice::Reject, None))
        }
        ApprovalCommand::Watch => watch(&context, &mut sources),
    }
}

/// Adds the beginning of a request's URL to a card, for a list.
fn with_url(Found { approval, mut json, .. }: Found) -> Value {
    let url = approval
        .card
        .fields
        .iter()
        .find(|field| approval.kind == ApprovalKind::Request && field.label == "URL");
    if let Some((fields, url)) = json.as_object_mut().zip(url) {
        fields.insert("url".into(), format!("{:.80}", url.value).into());
    }
    json
}

fn watch(context: &Context, sources: &mut Sources) -> Result<()> {
    eprintln!("Waiting for cards. Ctrl-C ends this.{}", sources.advice());
    let mut seen = HashSet::new();
    let mut waiting = sources.waiting()?;
    loop {
        // One card at a time, since the others may have been answered while this one was read.
        match waiting.into_iter().find(|found| seen.insert(found.approval.id.clone())) {
            None => sleep(LOOK_EVERY),
            Some(found) if context.json => say(&found.json)?,
            Some(found) => {
                say("")?;
                card::print(&found.approval)?;
                if stdin().is_terminal()
                    && let Some(answer) = ask(sources, &found, None)?
                    && let Err(error) = send(context, sources, &found, answer)
                {
                    eprintln!("error: {error:#}");
                }
            }
        }
        waiting = sources.waiting().unwrap_or_else(|error| {
            eprintln!("warning: {error:#}");
            sleep(10 * LOOK_EVERY);
            Vec::new()
        });
    }
}

/// Asks at the terminal. Returns `None` if the person leaves the card waiting, or it is answered elsewhere.
fn ask(sources: &mut Sources, found: &Found, access: Option<HostAccess>) -> Result<Option<Answer>> {
    let must_choose = found.approval.kind == ApprovalKind::Host && access.is_none();
    let choices = match access {
        None if must_choose => "d for downloads only, a for all",
        Some(HostAccess::All) => "y to allow everything",
        _ => "y to approve",
    };
    loop {
        // What was typed before the card appeared is no answer to it.
        tcflush(stdin(), QueueSelector::IFlush)?;
        eprint!("{}? Type {choices}, n to reject, or nothing to leave it: ", found.approval.card.title);
        while poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], Some(&LOOK_EVERY.try_into()?)).unwrap_or(0)
            == 0
        {
            let status = sources.find(found.approval.id.as_str()).map(|now| now.approval.status);
            if status.ok() != Some(found.approval.status) {
                eprintln!("\nIt has been answered elsewhere, or has ended.");
                return Ok(None);
            }
        }
        let typed = stdin().lines().next().transpose()?.unwrap_or_default();
        return Ok(Some(match typed.trim().to_ascii_lowercase().as_str() {
            "" => return Ok(None),
            "n" | "no" | "reject" => (Choice::Reject, None),
            "d" | "downloads" if must_choose => (Choice::Approve, Some(HostAccess::Downloads)),
            "a" | "all" if must_choose => (Choice::Approve, Some(HostAccess::All)),
            "y" | "yes" | "approve" => (Choice::Approve, access),
            _ => continue,
        }));
    }
}

fn send(context: &Context, sources: &mut Sources, found: &Found, (decision, access): Answer) -> Result<()> {
    let reply = sources.answer(found, decision, access)?;
    if context.json {
        return say_json(&reply);
    }
    say(card::standing(&sources.find(found.approval.id.as_str())?.approval))
}

fn save_attachments(sources: &Sources, found: &Found, folder: &Path) -> Result<()> {
    if found.approval.card.attachments.is_empty() {
        return Err(bad_input("this card has no attachments to save"));
    }
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    for (number, attachment) in (1..).zip(&found.approval.card.attachments) {
        // The sandbox chose the name. The number keeps it from being one that some program would act on.
        let name: String = attachment.name.chars().take(60).collect();
        let path = folder.join(format!("{number}-{}", name.replace('/', "_")));
        let mut file = File::create_new(&path).with_context(|| format!("cannot write {}", path.display()))?;
        let saved = sources.download(found, &attachment.handle, &mut file);
        if saved.is_err() || file.metadata()?.len() != attachment.size {
            fs::remove_file(&path)?;
            bail!("{} cannot be read whole; attachments are deleted once a card has ended", attachment.name);
        }
        eprintln!("Saved {}", path.display());
    }
    Ok(())
}
