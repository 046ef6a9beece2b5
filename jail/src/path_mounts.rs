//! Shows the command the programs on `PATH` and what they need to start, but not the tokens that are kept beside them.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    ffi::OsString,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::{
    JailSpec,
    layout::{Layout, Trace},
    report::{printable, say},
};

/// The names of a folder of programs whose parent folder is an installation.
const PROGRAMS: [&str; 4] = ["bin", "sbin", "shims", "condabin"];
/// The parts of an installation that hold code. It leaves out `etc`, `conf` and files such as `credentials.toml`.
const PARTS: [&str; 16] = [
    "bin",
    "boot",
    "completions",
    "include",
    "installs",
    "lib",
    "lib64",
    "libexec",
    "plugins",
    "pyenv.d",
    "pyvenv.cfg",
    "rbenv.d",
    "share",
    "shims",
    "version",
    "versions",
];
/// The files that mark a JDK or a Go installation. Those must be shown whole, and are safe to show whole.
const WHOLE_IF: [&str; 2] = ["lib/jrt-fs.jar", "go.env"];
/// The variables that name an installation, each with its default path below the home folder, if it has one.
const HOMES: [(&str, Option<&str>); 3] =
    [("GOROOT", None), ("JAVA_HOME", None), ("RUSTUP_HOME", Some(".rustup"))];

/// Where version managers keep Python, below the home folder. A virtual environment's links lead there.
const PYTHONS: [&str; 7] = [
    ".asdf/installs/python",
    ".local/share/hatch/pythons",
    ".local/share/mise/installs/python",
    ".local/share/pdm/python",
    ".local/share/uv/python",
    ".pyenv/versions",
    ".rye/py",
];

/// Returns the variables that tools need to find their installations once `HOME` is another folder.
pub fn tool_variables(home: Option<&Path>) -> Vec<(OsString, OsString)> {
    let in_home = |path: &str| home.map(|home| home.join(path)).filter(|path| path.exists());
    let named = HOMES.iter().filter_map(|(name, usual)| {
        Some((name.into(), env::var_os(name).or_else(|| usual.and_then(in_home).map(Into::into))?))
    });
    let entries =
        in_home(".local/lib").and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
    let python = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python")).take(1);
    named.chain(python.filter_map(|_| Some(("PYTHONUSERBASE".into(), in_home(".local")?.into())))).collect()
}

pub(crate) fn show(layout: &mut Layout, spec: &JailSpec, home: Option<&Path>) {
    let here = Path::new(&spec.working_dir);
    let holds_home = |folder: &Path| home.is_some_and(|home| home.starts_with(folder));
    let project =
        here.ancestors().filter(|folder| !holds_home(folder) && folder.join(".git").exists()).last();
    let mut mounts = PathMounts { layout, home, project, seen: BTreeSet::new(), unfollowed: BTreeMap::new() };
    for folder in spec.variable("PATH").into_iter().flat_map(env::split_paths) {
        mounts.folder(&here.join(folder));
    }
    for (name, _) in HOMES {
        if let Some(path) = spec.variable(name) {
            mounts.part(&here.join(path));
        }
    }
    if let Some(program) = spec.command.first().filter(|program| program.as_encoded_bytes().contains(&b'/')) {
        let program = here.join(program);
        if let Some(folder) = program.parent().filter(|folder| is_for_programs(folder)) {
            mounts.folder(folder);
        }
        mounts.program(&program);
    }
    for (target, link) in mounts.unfollowed.iter().filter(|(target, _)| !mounts.layout.is_shown(target)) {
        say(&printable(&format!(
            "warning: {} leads to {}, which is not shown, since a command could have left that link; \
             if it is yours, add that installation with --mount",
            link.display(),
            target.display()
        )));
    }
}

struct PathMounts<'a> {
    layout: &'a mut Layout,
    home: Option<&'a Path>,
    /// The checkout around the working directory. An earlier command may have been able to write to all of it.
    project: Option<&'a Path>,
    seen: BTreeSet<PathBuf>,
    /// The programs that are not shown although a link on `PATH` leads to them, each with that link.
    unfollowed: BTreeMap<PathBuf, PathBuf>,
}

impl PathMounts<'_> {
    fn folder(&mut self, path: &Path) {
        let Some(trace) = self.trace(path) else { return };
        self.layout.lead_to(&trace);
        let is_system = trace.real.starts_with("/usr") && !trace.real.starts_with("/usr/local");
        if is_system || !trace.real.is_dir() || !self.seen.insert(trace.real.clone()) {
            return;
        }
        self.layout.show(&trace);
        if let Some(packages) = trace.real.parent().filter(|_| trace.real.ends_with("node_modules/.bin")) {
            self.part(packages);
        }
        if let Some(root) = trace.real.parent().filter(|_| is_for_programs(&trace.real)) {
            // In a home folder and in its `.local`, `share` is where applications keep their data.
            let is_personal = self.home.is_some_and(|home| {
                root == home || fs::canonicalize(home.join(".local")).is_ok_and(|local| root == local)
            });
            let parts = PARTS.iter().filter(|part| !is_personal || part.starts_with("lib"));
            if WHOLE_IF.iter().any(|mark| root.join(mark).exists())
                && !self.layout.is_writable(root)
                && !is_personal
            {
                self.part(root)
            } else {
                parts.for_each(|part| self.part(&root.join(part)))
            }
        }
        let entries = fs::read_dir(&trace.real).into_iter().flatten().flatten();
        for link in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())) {
            self.program(&link.path());
        }
    }

    /// Shows the program at `path`, with its installation. pipx, uv and others put a link on `PATH` that leads to a
    /// program in an installation of its own.
    fn program(&mut self, path: &Path) {
        let is_program = |trace: &Trace| {
            trace.real.metadata().is_ok_and(|facts| facts.is_file() && facts.mode() & 0o111 != 0)
        };
        let Some(trace) = self.trace(path).filter(is_program) else { return };
        let is_new = !self.layout.is_shown(&trace.real);
        if let Some(folder) = trace.real.parent().filter(|folder| is_new && is_for_programs(folder)) {
            self.folder(folder);
        }
        self.layout.show(&trace);
    }

    fn part(&mut self, path: &Path) {
        if let Some(trace) = self.trace(path) {
            self.layout.show(&trace);
        }
    }

    /// Resolves `path`, or returns `None` if its target must not be added to the layout. The home folder and the
    /// folders above it are never added. A link that an earlier command could have left, as in `.venv/bin`, adds
    /// nothing but the project's own programs and a version manager's Python.
    fn trace(&mut self, path: &Path) -> Option<Trace> {
        let trace = Trace::of(path).ok()?;
        let holds_home =
            trace.real.parent().is_none() || self.home.is_some_and(|home| home.starts_with(&trace.real));
        let is_kernels = ["/dev", "/proc", "/sys"].iter().any(|own| trace.real.starts_with(own));
        if holds_home || is_kernels {
            return None;
        }
        let Some(link) = trace.links.iter().map(|(link, _)| link).find(|link| self.may_be_planted(link))
        else {
            return Some(trace);
        };
        if self.layout.is_shown(&trace.real) {
            // The target is shown already, and the link must not add the installation around the target.
            self.layout.lead_to(&trace);
            return None;
        }
        let is_projects = self.project_of(link).is_some_and(|project| trace.real.starts_with(project));
        if !trace.real.ancestors().take(2).any(is_for_programs) {
            return None;
        }
        if is_managed_python(&trace.real, self.home) || is_projects && !self.layout.is_writable(link) {
            return Some(trace);
        }
        self.unfollowed.insert(trace.real.clone(), link.clone());
        None
    }

    fn may_be_planted(&self, link: &Path) -> bool {
        self.layout.is_writable(link) || self.project_of(link).is_some()
    }

    /// The checkout or the virtual environment that holds `link`. An environment stays on `PATH` in other folders too.
    fn project_of<'a>(&'a self, link: &'a Path) -> Option<&'a Path> {
        let environment =
            link.ancestors().find(|folder| folder.ends_with(".venv") || folder.ends_with("venv"));
        self.project.filter(|project| link.starts_with(project)).or(environment)
    }
}

/// Whether `path` is in an interpreter's own `bin`. pyenv keeps virtual environments beside its
/// interpreters, and those hold private code.
fn is_managed_python(path: &Path, home: Option<&Path>) -> bool {
    let mut stores = PYTHONS.iter().filter_map(|store| fs::canonicalize(home?.join(store)).ok());
    let Some(root) = path.ancestors().nth(2) else { return false };
    stores.any(|store| root.parent() == Some(&store)) && !root.join("pyvenv.cfg").exists()
}

fn is_for_programs(folder: &Path) -> bool {
    folder.file_name().is_some_and(|name| PROGRAMS.iter().any(|known| name == *known))
}
