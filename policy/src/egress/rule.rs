//! Parses, prints and matches one entry of an allow list, a deny list or a secret's hosts.

mod forms;

use std::{fmt, net::Ipv6Addr, str::FromStr};

use crate::{
    Content, ContentKind, HostPattern, Invalid, Otherwise, PackageRule, PathPattern, RefPattern, Request,
    Target, host::split_port, invalid,
};

/// A host pattern, optionally limited to a port, to some methods or to some paths.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub host: HostPattern,
    /// If no port is given, an allow rule covers ports 80 and 443, and a deny rule covers every port.
    pub port: Option<u16>,
    /// The allowed methods, in upper case and sorted. An empty list allows any method.
    pub methods: Vec<String>,
    /// The allowed paths, sorted. An empty list allows any path.
    pub paths: Vec<PathPattern>,
    /// Whether to look inside TLS. If absent, traffic is inspected on ports 80 and 443 of an allowlist, and wherever
    /// methods or paths need that.
    pub inspect: Option<bool>,
    /// Allows only GET and HEAD without a body, and git's fetches. This is used instead of `methods`.
    pub download_only: bool,
    /// The refs that a git push may move, sorted. If there are any, no other push is allowed.
    pub push: Vec<RefPattern>,
    /// The path of a GraphQL endpoint, at which queries are allowed and nothing else is.
    pub graphql: Option<Box<PathPattern>>,
    /// What becomes of a request that neither this rule nor another for the same host allows.
    pub otherwise: Otherwise,
    /// The package index at this host and port. A rule that has one says nothing else.
    pub packages: Option<Box<PackageRule>>,
}

/// Whether a request matches a rule's methods and paths.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RuleMatch {
    No,
    /// The answer depends on how the origin reads the request.
    Ambiguous,
    Yes,
}

impl Rule {
    /// Returns the rule that allows every request to `host`.
    pub fn plain(host: HostPattern, port: Option<u16>) -> Self {
        let (methods, paths, inspect, download_only, push, graphql, otherwise, packages) = Default::default();
        Self { host, port, methods, paths, inspect, download_only, push, graphql, otherwise, packages }
    }

    pub fn of_packages(rule: PackageRule) -> Result<Self, Invalid> {
        let Target { host, port } = Target::of_parsed(rule.index.url())?;
        Ok(Self { packages: Some(rule.into()), ..Self::plain(host.into(), Some(port)) })
    }

    /// Returns the rule that relays `target` without inspection. If `both_web_ports` is set, the rule names no port.
    pub fn uninspected(target: &Target, both_web_ports: bool) -> Self {
        let port = Some(target.port).filter(|_| !both_web_ports);
        Self { inspect: Some(false), ..Self::plain(target.host.clone().into(), port) }
    }

    /// Whether the rule limits methods or paths, which can be checked only by inspecting each request.
    pub fn is_restricted(&self) -> bool {
        !self.methods.is_empty()
            || !self.paths.is_empty()
            || self.download_only
            || !self.push.is_empty()
            || self.graphql.is_some()
            || self.packages.is_some()
    }

    /// Whether the rule is a host and port and nothing more.
    pub fn is_plain(&self) -> bool {
        !self.is_restricted() && self.inspect.is_none()
    }

    pub fn allows_port(&self, port: u16) -> bool {
        self.port.map_or(port == 80 || port == 443, |written| written == port)
    }

    pub fn allows_target(&self, target: &Target) -> bool {
        self.allows_port(target.port) && self.host.matches(&target.host)
    }

    pub fn fit(&self, request: &Request) -> RuleMatch {
        if let Some(rule) = &self.packages {
            let wanted = rule.recognise(request, true);
            let is_allowed = wanted.is_some_and(|wanted| rule.takes(&wanted.name));
            return if is_allowed { RuleMatch::Yes } else { RuleMatch::No };
        }
        match self.reads(request) {
            None => self.method_fit(request).min(self.path_fit(request)),
            Some(ContentKind::Push) => self.push_fit(request).min(self.path_fit(request)),
            Some(ContentKind::Graphql) => self.graphql_fit(request),
        }
    }

    /// Returns the kind of content by which the rule judges `request`, in place of its method.
    pub(crate) fn reads(&self, request: &Request) -> Option<ContentKind> {
        if !self.push.is_empty() && request.may_be_push() {
            Some(ContentKind::Push)
        } else {
            self.graphql.as_ref().filter(|path| request.may_be_graphql_at(path)).map(|_| ContentKind::Graphql)
        }
    }

    pub(crate) fn allows_ref(&self, name: &str) -> bool {
        self.push.iter().any(|pattern| pattern.matches(name))
    }

    /// Whether the rule allows `request` by name: it lists the method, or has read what the request does.
    pub fn names_method_of(&self, request: &Request) -> bool {
        (!self.methods.is_empty() || self.reads(request).is_some()) && self.fit(request) == RuleMatch::Yes
    }

    /// Whether the rule would allow `request` if one of its paths that ends in `/*` ended in `/**`.
    pub(crate) fn allows_parent_of(&self, request: &Request) -> bool {
        let Some([path, ..]) = request.readings() else { return false };
        self.method_fit(request) == RuleMatch::Yes
            && self.paths.iter().any(|pattern| pattern.stops_above(path))
    }

    fn method_fit(&self, request: &Request) -> RuleMatch {
        if self.methods.is_empty() && !self.download_only {
            RuleMatch::Yes
        } else if request.overrides_method() {
            RuleMatch::Ambiguous
        } else if self.download_only && request.is_download()
            || self.methods.iter().any(|method| method == request.method().as_str())
        {
            RuleMatch::Yes
        } else {
            RuleMatch::No
        }
    }

    fn push_fit(&self, request: &Request) -> RuleMatch {
        match request.content() {
            _ if !request.is_push() => RuleMatch::Ambiguous,
            // An option can do more than move a ref. At Gitea, one makes a repository public.
            Some(Content::Push(push))
                if push.options.is_empty()
                    && push.updates.iter().all(|update| self.allows_ref(&update.name)) =>
            {
                RuleMatch::Yes
            }
            _ => RuleMatch::No,
        }
    }

    fn graphql_fit(&self, request: &Request) -> RuleMatch {
        let is_endpoint =
            |path: &String| self.graphql.as_ref().is_some_and(|endpoint| endpoint.matches(path));
        if request.overrides_method() || !request.readings().is_some_and(|all| all.iter().all(is_endpoint)) {
            RuleMatch::Ambiguous
        } else if request.is_graphql_query() {
            RuleMatch::Yes
        } else {
            RuleMatch::No
        }
    }

    pub(crate) fn path_fit(&self, request: &Request) -> RuleMatch {
        if self.paths.is_empty() {
            return RuleMatch::Yes;
        }
        let Some(readings) = request.readings() else { return RuleMatch::Ambiguous };
        match readings.iter().filter(|reading| self.paths.iter().any(|path| path.matches(reading))).count() {
            0 => RuleMatch::No,
            some if some < readings.len() => RuleMatch::Ambiguous,
            _ => RuleMatch::Yes,
        }
    }

    fn authority(&self) -> String {
        self.port.map_or_else(|| self.host.to_string(), |port| format!("{}:{port}", self.host))
    }
}

/// Reads a host pattern with an optional port, also when it was pasted as a URL.
impl FromStr for Rule {
    type Err = Invalid;

    fn from_str(typed: &str) -> Result<Self, Invalid> {
        let typed = typed.trim_ascii();
        let (scheme, rest) = typed.split_once("://").unwrap_or(("https", typed));
        let (authority, path) = rest.split_at(
            rest.find(['/', '#'])
                .into_iter()
                .chain(rest.find('?').filter(|_| rest.contains('=')))
                .min()
                .unwrap_or(rest.len()),
        );
        if authority.contains('@') {
            invalid!("a rule takes no user name or password; write the host alone");
        }
        let (host, port) = match authority.parse::<Ipv6Addr>() {
            Ok(ip) => (format!("[{ip}]").parse()?, None),
            Err(_) => split_port(authority).and_then(|(host, port)| Ok((host.parse()?, port)))?,
        };
        let rule = Self::plain(host, port);
        if port.is_none()
            && !["http", "https", "ws", "wss"].iter().any(|web| scheme.eq_ignore_ascii_case(web))
        {
            invalid!("{scheme} does not use port 80 or 443; write {}:PORT", rule.host);
        }
        if rule.host.base().ip().is_some() && path.trim_start_matches('/').parse::<u8>().is_ok() {
            invalid!(
                "a rule names one host, not a range; the operator refuses ranges with network.deny_ranges"
            );
        }
        // Dropping a path would allow more than was written.
        if !["", "/", "/*", "/**"].contains(&path) {
            let host = rule.authority();
            let path = path.split(['?', '#']).next().unwrap_or(path);
            let path = path.trim_end_matches(['/', '*']);
            if path.is_empty() {
                invalid!("a rule cannot go by a query or fragment; write {host} for the whole host");
            }
            invalid!(
                "this has a path; write {host} for the whole host, or \
                 {{host: \"{host}\", paths: [\"{path}\", \"{path}/**\"]}} for that path and what is below it"
            );
        }
        Ok(rule)
    }
}

/// Prints the rule as it would be written on one line of a policy.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_plain() {
            return f.write_str(&self.authority());
        } else if let Some(rule) = &self.packages {
            return rule.fmt(f);
        }
        write!(f, "{{host: {:?}", self.authority())?;
        if !self.methods.is_empty() {
            write!(f, ", methods: [{}]", self.methods.join(", "))?;
        }
        if !self.paths.is_empty() {
            write!(f, ", paths: {:?}", self.paths.iter().map(ToString::to_string).collect::<Vec<_>>())?;
        }
        if self.download_only {
            f.write_str(", download_only: true")?;
        }
        if !self.push.is_empty() {
            write!(f, ", push: {:?}", self.push.iter().map(ToString::to_string).collect::<Vec<_>>())?;
        }
        if let Some(path) = &self.graphql {
            write!(f, ", graphql: {:?}", path.to_string())?;
        }
        if !self.otherwise.refuses() {
            write!(f, ", otherwise: {}", self.otherwise)?;
        }
        if let Some(inspect) = self.inspect {
            write!(f, ", inspect: {inspect}")?;
        }
        f.write_str("}")
    }
}
