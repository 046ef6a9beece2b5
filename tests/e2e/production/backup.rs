//! `backup` and `restore`.

use std::io::BufRead;

use super::{
    furnished::{elsewhere, tables},
    *,
};
use crate::cli::run;

on_both_engines!(
    an_installation_moves_whole_from_sqlite_and_back,
    a_backup_under_load_is_of_one_moment_and_sends_no_mail_again,
    a_backup_of_an_unused_database_is_refused_and_changes_nothing,
);

async fn an_installation_moves_whole_from_sqlite_and_back(engine: Engine) {
    let mut furnished = Furnished::on(Engine::Sqlite).await;
    let before = furnished.picture().await;
    let first = furnished.server.launch.clone();
    furnished.gateway.office.world.stop().await;

    for (to, folder) in [(engine, "there"), (Engine::Sqlite, "back")] {
        let backup = lockkeeper(&furnished.server.launch, "backup -").await.ok();
        let launch = elsewhere(&first, to, folder).await;
        let mut restore = launch.command();
        restore.args(["restore", "-"]);
        run(restore, &backup).await.ok();

        // A backup holds no sequence of PostgreSQL's, so the counter moves past the numbers that those have given.
        let mut restored = tables(&lockkeeper(&launch, "backup -").await.ok());
        let mut stored = tables(&backup);
        let [counter, earlier] = [&mut restored, &mut stored].map(|tables| tables[0].1[0][1].take().as_i64());
        let (_, sessions) = stored.iter().find(|(name, _)| name == "sessions").unwrap();
        assert!(counter >= earlier && sessions.iter().all(|session| session[2].as_i64() <= counter));
        assert_eq!(restored, stored);
        assert!(!backup.contains(SECRET) && !backup.contains(furnished.read("data/master.key").trim()));
        furnished.gateway.office.move_to(launch.start().await);
        assert_eq!(furnished.picture().await, before);
        furnished.assert_all_works().await;
        if folder == "there" {
            furnished.gateway.office.world.stop().await;
        }
    }
    let approval = furnished.ana.get(&furnished.waiting()).await.ok();
    assert_eq!(furnished.answer(&approval, "approve").await.ok()["status"], "done");
    assert_eq!(furnished.account().sent[0].files[0].bytes, pattern(3000));
}

async fn a_backup_under_load_is_of_one_moment_and_sends_no_mail_again(engine: Engine) {
    let mut furnished = Furnished::on(engine).await;
    let load = Load::start(&furnished.sandbox().await, &[furnished.origin.at("fixed.test")], 20);
    load.sees(20, "200").await;
    let changing = async {
        for number in 0..30 {
            furnished.put_secret(&format!("s{number}"), json!({"hosts": ["a.test"]})).await;
        }
    };

    tokio::join!(lockkeeper(&furnished.server.launch, "backup live.jsonl"), changing).0.ok();

    assert_eq!(load.finish().await.kinds(), ["200"]);
    let approval = furnished.ana.get(&furnished.waiting()).await.ok();
    furnished.answer(&approval, "approve").await.ok();
    let launch = elsewhere(&furnished.server.launch, engine, "restored").await;
    lockkeeper(&launch, "restore live.jsonl").await.ok();
    furnished.gateway.office.move_to(launch.start().await);
    assert_eq!(furnished.answer(&approval, "approve").await.problem(), "409 not_pending");
    assert_eq!(furnished.account().sent.len(), 1);
    let secrets = furnished.admin.list("/v1/secrets?").await;
    let records = furnished.records("kind=secret_set").await;
    assert!(records.len() >= secrets.len());
    assert_eq!(furnished.verify("", "").await["intact"], true);
}

#[tokio::test]
async fn a_damaged_backup_or_a_used_database_is_refused_and_nothing_changes() {
    let world = World::start().await;
    let good = lockkeeper(&world.server.launch, "backup -").await.ok();
    let launch = &world.server.launch;
    let empty = elsewhere(launch, Engine::Sqlite, "new").await;
    let lines = Vec::from_iter(good.split_inclusive('\n'));
    for (to, file, expected) in [
        (launch, good.clone(), "holds an installation"),
        (&empty, good.replace("acme", "acne"), "checksum does not hold"),
        (&empty, lines[..lines.len() - 1].concat(), "cut short"),
        (&empty, good[..good.len() / 2].into(), "cut short"),
        (&empty, good.replacen("\n[", "\n[0,", 1), "line 3 is damaged"),
        (&empty, good.replacen("\"migrations\":", "\"migrations\":9", 1), "newer Lockkeeper"),
        (&empty, "PGDMP\n".into(), "not what `lockkeeper backup` writes"),
    ] {
        fs::write(launch.path("backup.jsonl"), file).unwrap();
        let ran = lockkeeper(to, "restore backup.jsonl").await;
        assert!(ran.code != 0 && ran.err.contains(expected), "{expected}: {}", ran.err);
    }

    world.admin.get("/v1/policy").await.ok();
    fs::write(launch.path("backup.jsonl"), good.replace('\n', "\r\n")).unwrap();
    lockkeeper(&empty, "restore backup.jsonl").await.ok();
    world.at(&empty.start().await).admin.get("/v1/policy").await.ok();
    let nowhere = lockkeeper(&elsewhere(launch, Engine::Sqlite, "nowhere").await, "backup other.jsonl").await;
    assert!(nowhere.err.contains("there is no database in") && !launch.path("other.jsonl").exists());
}

async fn a_backup_of_an_unused_database_is_refused_and_changes_nothing(engine: Engine) {
    let world = World::start().await;
    let unused = elsewhere(&world.server.launch, engine, "unused").await;
    lockkeeper(&world.server.launch, "backup good.jsonl").await.ok();
    let good = fs::read(unused.path("good.jsonl")).unwrap();
    fs::create_dir(unused.path("unused")).unwrap();
    fs::write(unused.path("unused/lockkeeper.db"), "").unwrap();

    let ran = lockkeeper(&unused, "backup good.jsonl").await;

    assert!(ran.code == 1 && ran.err.contains("was not backed up: it holds no installation"), "{}", ran.err);
    assert_eq!(fs::read(unused.path("good.jsonl")).unwrap(), good);
    let said = lockkeeper(&unused, "restore good.jsonl").await.err;
    let place = if engine == Engine::Sqlite { "/unused, as" } else { "database 127.0.0.1/" };
    assert!(said.starts_with("Restored the database") && said.contains(place), "{said}");
}

#[tokio::test]
async fn a_backup_that_is_stuck_in_a_named_pipe_only_puts_off_erasing_what_is_deleted() {
    let world = World::start().await;
    let launch = &world.server.launch;
    let rules = Vec::from_iter((0..9000).map(|n| format!("host-{n}.test")));
    world.allow(json!(rules)).await;
    world.put_secret("api", json!({"hosts": ["a.test"]})).await;
    crate::served::prepare(&launch.path(""), "mkfifo pipe");
    let mut backup = launch.command().args(["backup", "pipe"]).spawn().unwrap();
    let mut pipe = std::io::BufReader::new(fs::File::open(launch.path("pipe")).unwrap()).lines();
    assert!(pipe.next().unwrap().unwrap().contains("lockkeeper_backup"));
    let log_size = || fs::metadata(launch.path("data/lockkeeper.db-wal")).unwrap().len();

    world.admin.delete("/v1/secrets/api").await.ok();

    let stuck = log_size();
    assert!(stuck > 0 && pipe.last().unwrap().unwrap().contains("sha256"));
    assert!(backup.wait().unwrap().success());
    // Only erasing shrinks the log, and the next write may follow at once.
    eventually("the erasing", async || (log_size() < stuck).then_some(())).await;
}
