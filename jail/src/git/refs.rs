//! Carries out branches, tags, `HEAD` and the stash. Where the user has moved the same ref, both versions are kept.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::Path,
};

use anyhow::Result;

use super::{GitCommand, carry::Worktree, objects, records, split_once};
use crate::{
    files::{self, Lock, path_of},
    report::{Heading, WorkspaceReport},
};

const HEAD: &[u8] = b"HEAD";
const STASH: &str = "refs/stash";
/// A ref under this prefix makes git read one object in place of another, such as a tracked hook.
pub(super) const REPLACEMENTS: &str = "refs/replace/";
const REASON: &str = "lockkeeper run";
/// The ref namespaces that are private to each worktree.
const OWN: [&str; 3] = ["refs/bisect", "refs/rewritten", "refs/worktree"];
/// These refs are files, unless the repository keeps its refs in a reftable.
const MARKERS: [&str; 5] = ["CHERRY_PICK_HEAD", "MERGE_AUTOSTASH", "ORIG_HEAD", "REBASE_HEAD", "REVERT_HEAD"];

#[derive(PartialEq)]
enum Value {
    Object(String),
    Symbolic(Vec<u8>),
}

type Refs = BTreeMap<Vec<u8>, Value>;

/// The object and the message of each entry, the newest first.
type Stash = Vec<(Vec<u8>, Vec<u8>)>;

pub(super) struct CarriedRefs {
    /// Whether the checkout is on the branch on which the command left it.
    pub has_head: bool,
    /// The command's own commits, as lines for `git log --stdin`.
    pub range: String,
}

pub(super) fn carry(worktree: &Worktree, report: &mut WorkspaceReport) -> Result<CarriedRefs> {
    let read_copy = |at| {
        // Git lists no refs at all if one ref has lost its commit, as when a branch was deleted and pruned outside.
        read(worktree, at).or_else(|_| {
            objects::restore(worktree.copy)?;
            read(worktree, at)
        })
    };
    let base = read_copy(Worktree::at_base)?;
    let inside = read_copy(Worktree::at_inside)?;
    let now = read(worktree, Worktree::at_real)?;
    let stashed_before = stash_of(&base, worktree.at_base())?;
    let stashed = stash_of(&inside, worktree.at_inside())?;
    let new_entries = stashed.iter().filter(|entry| !stashed_before.contains(entry));
    let new_refs = inside.iter().filter(|(name, value)| base.get(*name) != Some(value));
    let tips: Vec<_> = new_entries
        .map(|(object, _)| String::from_utf8_lossy(object).into_owned())
        .chain(new_refs.filter_map(|(_, value)| value.object().map(String::from)))
        .collect();
    // Only the refs that the repository has now are sure to have all their history.
    objects::check(worktree, range(&tips, &now).as_bytes())?;

    let names: BTreeSet<_> = base.keys().chain(inside.keys()).map(Vec::as_slice).collect();
    let mut moves = Vec::new();
    let mut refused = Vec::new();
    for name in names {
        let wanted = inside.get(name);
        if wanted == base.get(name) || wanted == now.get(name) || name == STASH.as_bytes() {
            continue;
        }
        if name.starts_with(REPLACEMENTS.as_bytes()) || !worktree.is_given() && !name.starts_with(b"refs/") {
            report.add(Heading::LeftOut, &worktree.real, &String::from_utf8_lossy(name));
            continue;
        }
        // Git lists no ref that it cannot read, such as one that a power cut has left empty.
        if wanted.is_none() && worktree.inside.join(path_of(name)).is_file() {
            refused.push((name, "git cannot read it".to_owned()));
        } else if now.get(name) == base.get(name) || name != HEAD && follows(worktree, wanted, now.get(name))
        {
            moves.push(name);
        } else if name == HEAD || !follows(worktree, now.get(name), wanted) {
            refused.push((name, "it was changed outside too".to_owned()));
        }
    }

    let logs = logs_after(worktree);
    // Deletions go first, since `a` and `a/b` cannot both exist. `HEAD` goes last.
    moves.sort_by_key(|name| (*name == HEAD, inside.contains_key(*name)));
    let is_plain = |name: &&[u8]| *name != HEAD && matches!(inside.get(*name), Some(Value::Object(_)));
    let deletions: Vec<_> = moves.iter().copied().filter(|name| !inside.contains_key(*name)).collect();
    let updates: Vec<_> = moves.iter().copied().filter(is_plain).collect();
    let others = moves.iter().filter(|name| inside.contains_key(**name) && !is_plain(name));
    for batch in [deletions, updates].into_iter().chain(others.map(|name| vec![*name])) {
        // One transaction for the whole batch is quick. If it fails, each ref is tried by itself.
        if batch.len() > 1 && update(worktree, &batch, &inside, &now).is_ok() {
            continue;
        }
        for name in batch {
            if let Err(error) = update(worktree, &[name], &inside, &now) {
                refused.push((name, error.to_string()));
            }
        }
    }
    for (name, log) in logs {
        let is_refused = refused.iter().any(|(refused, _)| *refused == name);
        let is_moved = name == HEAD && worktree.is_given()
            || moves.contains(&name.as_slice()) && inside.contains_key(&name);
        if is_moved && !is_refused {
            Lock::take(&worktree.real.join("logs").join(path_of(&name)))?.write(&log)?;
        }
    }
    for (name, why) in &refused {
        rescue(worktree, name, inside.get(*name), why, report)?;
    }
    if stashed != stashed_before {
        carry_stash(worktree, &stashed_before, &stashed, &stash_of(&now, worktree.at_real())?)?;
    }
    Ok(CarriedRefs { has_head: !refused.iter().any(|(name, _)| *name == HEAD), range: range(&tips, &base) })
}

/// Whether git may be left to write to the ref `name`.
pub(super) fn is_plain_ref(name: &[u8]) -> bool {
    name.starts_with(b"refs/") && !name.starts_with(REPLACEMENTS.as_bytes())
}

impl Value {
    fn object(&self) -> Option<&str> {
        match self {
            Self::Object(object) => Some(object),
            Self::Symbolic(_) => None,
        }
    }
}

/// Returns the commits that are reachable from `tips` but not from `known`, as lines for git's `--stdin`.
fn range(tips: &[String], known: &Refs) -> String {
    if tips.is_empty() {
        return String::new();
    }
    let ends = known.values().filter_map(Value::object).map(|object| format!("^{object}\n"));
    tips.iter().map(|tip| format!("{tip}\n")).chain(ends).collect()
}

fn read<'a>(worktree: &Worktree<'a>, at: fn(&Worktree<'a>) -> GitCommand) -> Result<Refs> {
    let patterns = if worktree.is_linked() { &OWN[..] } else { &[] };
    let format = "--format=%(refname) %(objectname) %(symref)";
    let listed = at(worktree).args(["for-each-ref", format]).args(patterns).run()?;
    let mut refs = Refs::new();
    for line in files::lines(&listed) {
        let mut words = line.trim_ascii_end().split(|byte| *byte == b' ');
        match (words.next(), words.next(), words.next()) {
            (Some(name), Some(object), None) => refs.insert(name.into(), object_of(object)),
            (Some(name), _, Some(target)) => refs.insert(name.into(), Value::Symbolic(target.into())),
            _ => None,
        };
    }
    let verified = |name: &str| at(worktree).args(["rev-parse", "--verify", "--quiet", name]).run();
    let head = match at(worktree).args(["symbolic-ref", "--quiet", "HEAD"]).run() {
        Ok(branch) => Value::Symbolic(branch.trim_ascii_end().into()),
        Err(_) => object_of(&verified("HEAD")?),
    };
    refs.insert(HEAD.into(), head);
    if worktree.real.join("reftable").is_dir() {
        refs.extend(
            MARKERS
                .iter()
                .filter_map(|name| Some((name.as_bytes().into(), object_of(&verified(name).ok()?)))),
        );
    }
    Ok(refs)
}

fn object_of(text: &[u8]) -> Value {
    Value::Object(String::from_utf8_lossy(text.trim_ascii_end()).into())
}

/// Whether `later` holds all the history of `earlier`.
fn follows(worktree: &Worktree, later: Option<&Value>, earlier: Option<&Value>) -> bool {
    let (Some(Value::Object(later)), Some(Value::Object(earlier))) = (later, earlier) else { return false };
    worktree.at_real().args(["merge-base", "--is-ancestor", earlier, later]).run().is_ok()
}

/// Gives each of `names` the value that it has in `inside`. Git refuses if a ref has moved from the
/// object that `now` has for it.
fn update(worktree: &Worktree, names: &[&[u8]], inside: &Refs, now: &Refs) -> Result<()> {
    let mut script = Vec::new();
    for name in names {
        let old = match now.get(*name) {
            Some(Value::Object(object)) => format!(" {object}"),
            _ => String::new(),
        };
        let (verb, new) = match inside.get(*name) {
            Some(Value::Symbolic(target)) => {
                // Git would write the next commit's id to whichever file the target named.
                anyhow::ensure!(is_plain_ref(target), "it points to no ordinary ref");
                let call = worktree.at_real().args(["symbolic-ref", "-m", REASON]);
                call.args([OsStr::from_bytes(name), OsStr::from_bytes(target)]).run()?;
                continue;
            }
            Some(Value::Object(object)) if now.contains_key(*name) => ("update", format!(" {object}")),
            Some(Value::Object(object)) => ("create", format!(" {object}")),
            None => ("delete", String::new()),
        };
        script.extend([verb.as_bytes(), b" ", name, new.as_bytes(), old.as_bytes(), b"\n"].concat());
    }
    if !script.is_empty() {
        worktree.at_real().args(["update-ref", "--no-deref", "-m", REASON, "--stdin"]).run_with(&script)?;
    }
    Ok(())
}

/// Reports a ref that was not carried out, and saves the command's version under a new branch or tag,
/// so that no commit is lost.
fn rescue(
    worktree: &Worktree,
    name: &[u8],
    wanted: Option<&Value>,
    why: &str,
    report: &mut WorkspaceReport,
) -> Result<()> {
    let name = String::from_utf8_lossy(name);
    let mut detail = format!("{name}, since {why}");
    if let Some(Value::Object(object)) = wanted
        && !name.starts_with("refs/remotes/")
    {
        let kind = if name.starts_with("refs/heads/") || name == "HEAD" { "heads" } else { "tags" };
        let short = name.splitn(3, '/').last().unwrap_or_default();
        let spare = format!("lockkeeper/{}/{short}", worktree.copy.id);
        worktree
            .at_real()
            .args(["update-ref", "-m", REASON, &format!("refs/{kind}/{spare}"), object])
            .run()?;
        detail += &format!(". The command's is now {spare}");
    }
    report.add(Heading::LeftOut, &worktree.real, &detail);
    Ok(())
}

/// Returns the new contents of each reflog: the user's lines, and then the command's. The command's own lines say more
/// than a single line for the whole run would.
fn logs_after(worktree: &Worktree) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut logs = Vec::new();
    for path in &worktree.changed {
        let Ok(name) = path.strip_prefix("logs") else { continue };
        if name != Path::new("HEAD") && !name.starts_with("refs/heads") {
            continue;
        }
        let [base, inside, mut log] = worktree.versions(path).map(Option::unwrap_or_default);
        let known: BTreeSet<_> = files::lines(&base).chain(files::lines(&log)).collect();
        let added: Vec<_> = files::lines(&inside).filter(|line| !known.contains(line)).collect();
        if !added.is_empty() {
            let added = added.concat();
            log.extend(added);
            logs.push((name.as_os_str().as_bytes().into(), log));
        }
    }
    logs
}

/// Reads the stash, which is a list held in a reflog.
fn stash_of(refs: &Refs, call: GitCommand) -> Result<Stash> {
    if !refs.contains_key(STASH.as_bytes()) {
        return Ok(Vec::new());
    }
    let listed =
        call.args(["log", "--no-show-signature", "-g", "-z", "--format=%H %gs", STASH, "--"]).run()?;
    let entries = records(&listed).filter_map(|record| split_once(record, b' '));
    Ok(entries.map(|(object, message)| (object.into(), message.into())).collect())
}

/// Removes the stash entries that the command dropped, and puts the entries that it added on top.
fn carry_stash(worktree: &Worktree, before: &Stash, wanted: &Stash, present: &Stash) -> Result<()> {
    let is_dropped = |entry| before.contains(entry) && !wanted.contains(entry);
    if !present.is_empty() && present.iter().all(is_dropped) {
        worktree.at_real().args(["update-ref", "-d", STASH]).run()?;
    } else {
        for (place, _) in present.iter().enumerate().rev().filter(|(_, entry)| is_dropped(entry)) {
            let entry = format!("{STASH}@{{{place}}}");
            worktree.at_real().args(["reflog", "delete", "--updateref", "--rewrite", &entry]).run()?;
        }
    }
    for (object, message) in
        wanted.iter().rev().filter(|entry| !before.contains(entry) && !present.contains(entry))
    {
        let message = if message.is_empty() { REASON.as_bytes() } else { message };
        let call = worktree.at_real().args(["update-ref", "--create-reflog", "-m"]);
        call.args([message, STASH.as_bytes(), object].map(OsStr::from_bytes)).run()?;
    }
    Ok(())
}
