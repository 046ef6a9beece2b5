//! Pools connections to PostgreSQL, with a time limit on every wait.
//!
//! sqlx's own pool pings each connection that is returned to it, with no time limit. After a fail-over that sends no
//! TCP resets, every slot in that pool can be stuck in such a ping.

use std::{
    io,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sqlx::{
    ConnectOptions, Connection, Error, Executor, PgConnection, Row,
    postgres::{PgConnectOptions, PgSslMode},
};
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::db::{LONGEST_WAIT, STATEMENTS_KEPT};
use crate::StoreError;

/// The time limit for one statement. It is longer than a frozen replica can hold a lock.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
/// Makes PostgreSQL time out before the client does. Otherwise a server process would go on waiting for a lock on
/// behalf of a client that has left.
const SET_UP: &str = "SET idle_in_transaction_session_timeout = '8s'; SET statement_timeout = '9s'";
/// A connection that has been idle for longer than this is pinged before it is used.
const TRUSTED_FOR: Duration = Duration::from_secs(2);

pub(crate) struct PgPool {
    options: PgConnectOptions,
    places: Arc<Semaphore>,
    idle: Mutex<Vec<(PgConnection, Instant)>>,
}

pub(crate) struct PooledPgConn {
    pool: Arc<PgPool>,
    held: Option<(PgConnection, OwnedSemaphorePermit)>,
    patience: Duration,
    is_in_transaction: bool,
    /// The connection's last statement failed, or its result was not awaited.
    is_in_doubt: bool,
}

/// Parses the database's URL. A database on another machine is reached by verified TLS unless the URL names a mode,
/// because whoever can pose as the database controls every policy. Where sqlx's TLS would be weaker than libpq's, this
/// function makes up the difference or logs a warning.
pub(crate) fn options_of(url: &str) -> Result<PgConnectOptions, Error> {
    let options = url.parse::<PgConnectOptions>()?;
    let query = url.split_once('?').map_or("", |(_, query)| query);
    let names = || query.split('&').filter_map(|pair| Some(pair.split_once('=')?.0));
    for name in names().filter(|name| !is_understood(name)) {
        tracing::warn!(name, "a parameter of database_url is not understood, and does nothing");
    }
    let has_root = names().any(|name| matches!(name, "sslrootcert" | "ssl-root-cert" | "ssl-ca"));
    let has_mode = names().any(|name| matches!(name, "sslmode" | "ssl-mode"));
    // With `hostaddr`, the host's name says nothing about where the connection goes.
    let has_address = names().any(|name| name == "hostaddr") || std::env::var_os("PGHOSTADDR").is_some();
    let mode = match options.get_ssl_mode() {
        _ if !has_mode && (has_address || !is_on_this_machine(&options)) => PgSslMode::VerifyFull,
        PgSslMode::Require if has_root => PgSslMode::VerifyCa,
        mode => mode,
    };
    let weakness = match mode {
        PgSslMode::VerifyFull => None,
        // sqlx trusts the given root as well as the system's roots, whereas libpq trusts the given root alone.
        PgSslMode::VerifyCa => Some("any certificate from a public authority passes as the database's"),
        _ => has_root.then_some("sslrootcert does nothing"),
    };
    if let Some(weakness) = weakness {
        tracing::warn!("without sslmode=verify-full in database_url, {weakness}");
    }
    let has_capacity = names().any(|name| name == "statement-cache-capacity");
    let options = if has_capacity { options } else { options.statement_cache_capacity(STATEMENTS_KEPT) };
    // PgBouncer refuses a connection that sets `extra_float_digits`, and no column is a float.
    Ok(options.ssl_mode(mode).extra_float_digits(None).disable_statement_logging())
}

/// Opens a connection at start-up. If the database cannot prove its name, the error says how to correct the URL.
pub(crate) async fn connect(options: &PgConnectOptions) -> Result<PgConnection, StoreError> {
    let is_verifying = matches!(options.get_ssl_mode(), PgSslMode::VerifyFull);
    match within(LONGEST_WAIT * 2, options.connect()).await {
        Err(Error::Tls(cause)) if is_verifying => Err(StoreError::Unverified(cause.to_string())),
        // This is how rustls reports a certificate that it refuses.
        Err(Error::Io(cause)) if is_verifying && cause.kind() == io::ErrorKind::InvalidData => {
            Err(StoreError::Unverified(cause.to_string()))
        }
        outcome => Ok(outcome?),
    }
}

/// Refuses a pooler that shares one PostgreSQL session among several connections, before Lockkeeper leaves a setting or
/// a lock in that session.
///
/// Such a pooler shows itself by giving two connections the same server process, or one connection several.
pub(crate) async fn check_own_session(
    first: &mut PgConnection,
    options: &PgConnectOptions,
) -> Result<(), StoreError> {
    let process = async |connection: &mut PgConnection| -> Result<i32, Error> {
        within(LONGEST_WAIT, connection.fetch_one(sqlx::raw_sql("SELECT pg_backend_pid()"))).await?.try_get(0)
    };
    let mut second = connect(options).await?;
    let own = process(first).await?;
    let is_own =
        process(&mut second).await? != own && process(first).await? == own && process(first).await? == own;
    second.close().await.ok();
    if is_own { Ok(()) } else { Err(StoreError::SharedSessions) }
}

fn is_on_this_machine(options: &PgConnectOptions) -> bool {
    let host = options.get_host();
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    options.get_socket().is_some()
        || host.starts_with('/')
        || host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|address| address.to_canonical().is_loopback())
}

fn is_understood(parameter: &str) -> bool {
    const KNOWN: &str = "sslmode ssl-mode sslrootcert ssl-root-cert ssl-ca sslcert ssl-cert sslkey ssl-key \
        statement-cache-capacity host hostaddr port dbname user password application_name options";
    KNOWN.split(' ').any(|known| known == parameter) || parameter.starts_with("options[")
}

impl PgPool {
    pub fn new(options: PgConnectOptions, size: usize) -> Arc<Self> {
        Arc::new(Self { options, places: Arc::new(Semaphore::new(size)), idle: Mutex::default() })
    }

    pub async fn lend(self: &Arc<Self>) -> Result<PooledPgConn, Error> {
        let find = async {
            let permit = self.places.clone().acquire_owned().await.map_err(|_| Error::PoolClosed)?;
            Ok((self.connection().await?, permit))
        };
        let held = Some(within(LONGEST_WAIT, find).await?);
        Ok(PooledPgConn {
            pool: self.clone(),
            held,
            patience: PATIENCE,
            is_in_transaction: false,
            is_in_doubt: false,
        })
    }

    pub async fn close(&self) {
        self.places.close();
        let idle = std::mem::take(&mut *self.idle.lock());
        for (connection, _) in idle {
            connection.close().await.ok();
        }
    }

    async fn connection(&self) -> Result<PgConnection, Error> {
        let latest = self.idle.lock().pop();
        if let Some((mut connection, since)) = latest {
            if since.elapsed() < TRUSTED_FOR || within(LONGEST_WAIT / 2, connection.ping()).await.is_ok() {
                return Ok(connection);
            }
            self.forget_idle();
        }
        // Setting the mode makes sqlx read the certificate files again, in case they have been renewed.
        let mut connection = self.options.clone().ssl_mode(self.options.get_ssl_mode()).connect().await?;
        sqlx::raw_sql(SET_UP).execute(&mut connection).await?;
        Ok(connection)
    }

    /// Drops every idle connection, since whatever has broken one connection has probably broken them all.
    fn forget_idle(&self) {
        self.idle.lock().clear();
    }
}

impl PooledPgConn {
    pub async fn begin(mut self, sql: &'static str) -> Result<Self, Error> {
        self.is_in_transaction = true;
        self.rows(sqlx::query(sql)).await.map(|_| self)
    }

    pub async fn be_patient(&mut self) -> Result<(), Error> {
        self.patience = Duration::from_secs(600);
        self.rows(sqlx::query("SET statement_timeout = '599s'")).await.map(drop)
    }

    pub async fn commit(mut self) -> Result<(), Error> {
        if self.is_in_transaction {
            self.rows(sqlx::query("COMMIT")).await?;
            self.is_in_transaction = false;
        }
        Ok(())
    }

    pub async fn rows(&mut self, query: PgQuery<'_>) -> Result<Vec<sqlx::postgres::PgRow>, Error> {
        let (connection, _) = self.held.as_mut().ok_or(Error::PoolClosed)?;
        self.is_in_doubt = true;
        let outcome = within(self.patience, query.fetch_all(connection)).await;
        self.is_in_doubt = outcome.is_err();
        if let Err(Error::Io(_)) = outcome {
            self.held = None;
            self.pool.forget_idle();
        }
        outcome
    }
}

pub(super) type PgQuery<'q> = sqlx::query::Query<'q, sqlx::Postgres, sqlx::postgres::PgArguments>;

impl Drop for PooledPgConn {
    fn drop(&mut self) {
        let Some((mut connection, permit)) = self.held.take() else { return };
        let pool = self.pool.clone();
        let is_in_transaction = self.is_in_transaction;
        if !is_in_transaction && !self.is_in_doubt && self.patience == PATIENCE {
            return pool.idle.lock().push((connection, Instant::now()));
        }
        let settle = async move {
            let sql = if is_in_transaction { "ROLLBACK" } else { SET_UP };
            match within(PATIENCE, sqlx::raw_sql(sql).execute(&mut connection)).await {
                Ok(_) => pool.idle.lock().push((connection, Instant::now())),
                Err(_) => pool.forget_idle(),
            }
            drop(permit);
        };
        // If there is no runtime, the connection is dropped, and closing its socket also rolls back.
        drop(Handle::try_current().map(|runtime| runtime.spawn(settle)));
    }
}

pub(crate) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let timed_out =
        |_| Err(Error::Io(io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {limit:?}"))));
    timeout(limit, work).await.unwrap_or_else(timed_out)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_written_size_of_the_statement_cache_holds() {
        let capacity = |url| {
            options_of(url)
                .unwrap()
                .to_url_lossy()
                .query_pairs()
                .find(|(name, _)| name == "statement-cache-capacity")
                .unwrap()
                .1
                .parse()
        };
        assert_eq!(capacity("postgres://u@localhost/d?statement-cache-capacity=7"), Ok(7));
        assert_eq!(capacity("postgres://u@localhost/d"), Ok(STATEMENTS_KEPT));
    }

    #[test]
    fn only_a_database_on_this_machine_or_a_written_mode_goes_unverified() {
        for (url, is_verified) in [
            ("postgres://u@db.example.org/d", true),
            ("postgres://u@192.0.2.7/d", true),
            ("postgres://u@[2001:db8::7]/d", true),
            ("postgres://u@localhost.example.org/d", true),
            ("postgres://u@localhost/d?host=db.example.org", true),
            ("postgres://u@localhost/d?hostaddr=192.0.2.7", true),
            ("postgres://u@db.example.org/d?sslrootcert=root.pem", true),
            ("postgres://u@db.example.org/d?application_name=sslmode", true),
            ("postgres://u@db.example.org/d?sslmode=disable", false),
            ("postgres://u@db.example.org/d?ssl-mode=prefer", false),
            ("postgres://u@localhost/d", false),
            ("postgres://u@127.0.0.2/d", false),
            ("postgres://u@[::1]/d", false),
            ("postgres://u@%2Frun%2Fpostgresql/d", false),
            ("postgres:///d?host=/run/postgresql", false),
        ] {
            let mode = options_of(url).unwrap().get_ssl_mode();
            assert_eq!(matches!(mode, PgSslMode::VerifyFull), is_verified, "{url}");
        }
    }
}
