//! Asks the caller of `lockkeeper run` about the command's traffic.
//!
//! The command shares the caller's terminal and could draw a false card there. So this only tells of each question,
//! and `lockkeeper approval` shows the card and takes the answer elsewhere.
//!
//! The cards are kept as a server keeps them, in a database of this run's own. That is made at the first question, is
//! sealed with a key that is never stored, and is deleted at the end.

mod socket;

use std::{
    fs,
    io::{IsTerminal, Write, stderr},
    path::PathBuf,
    sync::Arc,
};

use anyhow::Result;
use lockkeeper_audit::Trail;
use lockkeeper_broker::{Approver, Broker, Providers};
use lockkeeper_policy::{ApprovalLink, Author, Denial, HumanDuration, Kind, Record, Target};
use lockkeeper_state::{
    ReplicaState, Session,
    approvals::{Asker, Asking, BodyPieces, HeldRequest, Question, RequestApproval},
};
use lockkeeper_store::{ChangeKind, Keyring, Location, OrgRow, PendingCalls, SessionRow, Store};
use prometheus_client::registry::Registry;
use tokio::{
    runtime::Handle,
    sync::OnceCell,
    task::{JoinSet, spawn_blocking},
};

use crate::{cli::output::printable, data_dir::DataDir, run_socket::RunFolder};

/// Makes a run's cards, and tells the caller of each.
pub struct RunAsker(pub Arc<RunApprovals>);

pub struct RunApprovals {
    pub folder: DataDir,
    pub org: OrgRow,
    pub session: SessionRow,
    pub keyring: Arc<Keyring>,
    pub replica: Arc<ReplicaState>,
    pub trail: Arc<Trail>,
    /// The shell command that starts this program with this data folder.
    pub own_command: String,
    pub opened: OnceCell<Opened>,
}

pub struct Opened {
    store: Arc<Store>,
    broker: Arc<Broker>,
    _tasks: JoinSet<()>,
}

impl Asker for RunAsker {
    fn ask_about_host<'a>(&'a self, session: &'a Arc<Session>, target: &'a Target) -> Asking<'a, Question> {
        Box::pin(async {
            let question = self.0.broker().await?.held.ask_about_host(session, target).await?;
            self.0.tell_of(&question);
            Ok(question)
        })
    }

    fn ask_about_request<'a>(
        &'a self,
        session: &'a Arc<Session>,
        request: HeldRequest,
        body: &'a mut dyn BodyPieces,
    ) -> Asking<'a, (Question, Box<dyn RequestApproval>)> {
        Box::pin(async {
            let (question, approval) =
                self.0.broker().await?.held.ask_about_request(session, request, body).await?;
            self.0.tell_of(&question);
            Ok((question, approval))
        })
    }
}

impl RunApprovals {
    /// Withdraws the cards that still wait, and deletes the run's folder.
    pub async fn close(&self) {
        if let Some(Opened { store, broker, .. }) = self.opened.get() {
            broker.drain(HumanDuration::seconds(1)).await;
            if let Err(error) = self.withdraw(store, broker).await {
                writeln!(stderr(), "warning: the end of the waiting cards is not recorded: {error}").ok();
            }
            store.close().await;
        }
        fs::remove_dir_all(self.path()).ok();
    }

    async fn withdraw(&self, store: &Store, broker: &Broker) -> Result<()> {
        let mut change = store.change(&self.org.id).await?;
        broker
            .reaper
            .withdraw(&mut change, PendingCalls::InSession(&self.session.id), &Author::Operator)
            .await?;
        let mut records =
            change.commit(ChangeKind::Org, Record::new(self.org.created_at, Kind::SessionEnded)).await?;
        // The session's own end is recorded apart from this database.
        records.pop();
        self.trail.publish(records);
        Ok(())
    }

    fn path(&self) -> PathBuf {
        RunFolder::parent(&self.folder).join(self.session.id.as_str())
    }

    async fn broker(self: &Arc<Self>) -> Result<Arc<Broker>, Denial> {
        if let Some(opened) = self.opened.get() {
            return Ok(opened.broker.clone());
        }
        // Opening a database cannot move between threads, and must not stop halfway when a client hangs up.
        let run = self.clone();
        let opening = spawn_blocking(move || {
            let opened = Handle::current().block_on(run.opened.get_or_try_init(|| run.open()));
            opened.map(|opened| opened.broker.clone())
        });
        opening.await.map_err(Into::into).flatten().map_err(|error| {
            say(&format!("Lockkeeper cannot keep a card in {}: {error:#}", self.path().display()));
            Denial::Unavailable("the question cannot be stored")
        })
    }

    async fn open(&self) -> Result<Opened> {
        // Listing the other runs clears away what killed ones have left. An attempt that failed may have left this one.
        RunFolder::all(&self.folder);
        fs::remove_dir_all(self.path()).ok();
        fs::create_dir_all(self.path())?;
        let store = Arc::new(Store::open(Location::Sqlite(&self.path())).await?);
        store.adopt(&self.keyring).await?;
        let mut change = store.change(&self.org.id).await?;
        change.insert_org(&self.org).await?;
        change.insert_session(&self.session).await?;
        change.commit(ChangeKind::Org, Record::new(self.org.created_at, Kind::OrgCreated)).await?;

        let mut providers = Providers::new(&Default::default(), "http://localhost")?;
        providers.approval_url = format!("{}{{id}}", ApprovalLink::WITHOUT_CONSOLE);
        let Self { keyring, replica, trail, .. } = self;
        let mut metrics = Registry::default();
        let broker = Broker::new(
            store.clone(),
            keyring.clone(),
            replica.clone(),
            trail.clone(),
            providers,
            &mut metrics,
        );
        let person = self.session.spec.actor.id.clone();
        let author = Author::Person { id: person.clone(), voucher: Default::default() };
        let approver = Approver { org: self.org.id.clone(), person, author };
        let mut tasks = JoinSet::new();
        tasks.spawn(socket::serve(socket::bind(&self.path())?, broker.approvals.clone(), approver));
        let reaper = broker.reaper.clone();
        tasks.spawn(async move { reaper.run_reaper().await });
        Ok(Opened { store, broker, _tasks: tasks })
    }

    fn tell_of(&self, Question { link, new_title }: &Question) {
        if let Some(title) = new_title {
            say(&format!("Lockkeeper asks: {}?", printable(title)));
            say(&format!("  In another terminal: {} approval approve {}", self.own_command, link.id));
        }
    }
}

/// The command may have put the terminal in raw mode, where a line feed does not return the cursor.
fn say(line: &str) {
    let end = if stderr().is_terminal() { "\r\n" } else { "\n" };
    stderr().write_all(format!("{line}{end}").as_bytes()).ok();
}
