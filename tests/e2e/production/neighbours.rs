//! One organisation floods the server, and another notices nothing.

use lockkeeper_testkit::flood::{self, Flood};

use super::*;

#[tokio::test]
async fn no_flood_makes_a_request_or_a_change_of_another_organisation_fail() {
    let (origin, flooded) = (Origin::start().await, Origin::start().await);
    let world = World::with(|launch| {
        launch.settings["log"] = json!({});
        // Fewer connections than the slow ones want.
        launch.limit_descriptors(768);
    });
    let world = world.await;
    world.dns.answer(flood::DEAD, Answer::Silence);
    world.open_with(json!({})).await;
    let noisy = world.other_org().await;
    noisy.set_policy(json!({"egress": {"mode": "open", "deny": [format!(".{}", flood::DENIED)]}})).await;
    noisy.put_secret("api", json!({"hosts": [flooded.at(&format!("*.{}", flood::OPENED))]})).await;

    for (round, kind) in flood::Kind::ALL.into_iter().enumerate() {
        let sandbox = noisy.sandbox_with(json!({"grants": ["secret:api"]})).await;
        let flood = Flood::start(kind, &sandbox, world.server.api, flooded.port);
        // New certificates are limited only after 500.
        let enough = if matches!(kind, flood::Kind::NewCertificates) { 700 } else { 32 };
        eventually("the flood", async || (flood.connections() >= enough).then_some(())).await;
        sleep(Duration::from_millis(300)).await;

        for (number, way) in Way::ALL.into_iter().cycle().take(12).enumerate() {
            let quiet = world.sandbox_for(way, &origin).await;
            let reply = quiet.get(way, &origin.at(&format!("new{round}-{number}.test")), "/").await;
            assert_eq!(
                (reply.outcome().as_str(), reply.text().as_str()),
                ("200", "ok"),
                "{way:?} beside {kind:?}"
            );
        }

        drop(flood);
        noisy.service.delete(&session_path(&sandbox)).await.ok();
    }
    assert_eq!(origin.take().len(), 72);
    assert_eq!(world.records("decision=deny").await.len(), 0);
    for code in ["host_denied", "rate_limited"] {
        assert!(
            noisy.admin.get(&format!("/v1/audit?code={code}")).await.ok()["items"][0].is_object(),
            "{code}"
        );
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn clients_that_have_not_signed_in_hold_only_a_small_share_of_the_descriptors() {
    let world = World::with(|launch| launch.limit_descriptors(2048)).await;
    let open = || fs::read_dir(format!("/proc/{}/fd", world.server.pid())).unwrap().count();
    let (before, mut crowd) = (open(), Vec::new());

    for number in 0..400 {
        let (from, to) =
            (format!("127.0.1.{}", number % 200 + 1), [world.server.proxy, world.server.api][number % 2]);
        crowd.push(Socket::connect(&from, to).await);
    }

    // Both listeners take connections in order, so they have taken the crowd by now.
    assert_eq!(world.sandbox().await.connect("a.test:443").await, "403 internet_off");
    let share = 2048 / 40 + 2048 / 80;
    assert_closes(eventually("a small share", async || (open() <= before + share + 4).then_some(()))).await;
}
