//! `--publish` and `--host-port`.

use super::*;
use crate::cli::spawn_piped;

#[tokio::test]
#[ignore = "needs namespaces, curl and Python"]
async fn a_published_port_is_reached_on_the_loopback_alone_and_only_while_the_command_runs() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    fs::write(caller.path("page"), pattern(3 << 20)).unwrap();
    let script = "python3 -m http.server -b 127.0.0.1 3000 & python3 -m http.server -b ::1 80 & python3 -m http.server 3001 &
        timeout 60 sh -c 'until [ -e done ]; do sleep 0.1; done'";
    let flags = ["--publish", "3000", "--publish", "8080:80"];
    let mut running = spawn_piped(caller.command(&flags, &format!("exec 2>/dev/null; {script}")));
    let fetch = "curl -fs --retry 30 --retry-delay 1 --retry-all-errors -o copy";
    for place in ["127.0.0.1:3000", "[::1]:3000", "127.0.0.1:8080"] {
        caller.in_home(&format!("{fetch} 'http://{place}/page'; cmp copy work/page")).await;
    }
    let status_at =
        async |place: &str| caller.in_home(&format!("curl -s http://{place}/page || echo $?")).await;
    for place in [&format!("{PUBLIC}:3000"), "127.0.0.1:3001"] {
        assert_eq!(status_at(place).await, "7\n");
    }
    let second = caller.run(&flags, "touch ran").await;
    assert!(
        second.code == 125 && second.err.contains("OTHER:3000") && !caller.path("ran").exists(),
        "{}",
        second.err
    );

    fs::write(caller.path("done"), "").unwrap();
    assert!(running.wait().await.unwrap().success());
    assert_eq!(status_at("127.0.0.1:3000").await, "7\n");
}

#[tokio::test]
#[ignore = "needs namespaces and curl"]
async fn one_flag_reaches_one_port_of_the_host_and_never_lockkeepers_own() {
    in_namespace!();
    let world = World::start().await;
    let caller = Caller::of(&world.server.launch);
    let (model, other) = (Origin::start().await, Origin::start().await);
    let script =
        format!("curl -s localhost:{0} localhost:11434 127.0.0.1:{1} 198.18.0.1:{0}", model.port, other.port);
    let ran = caller
        .run(
            &["--host-port", &model.port.to_string(), "--host-port", &format!("11434:{}", model.port)],
            &script,
        )
        .await;
    assert!(ran.out.starts_with("okok"), "{}{}", ran.out, ran.err);
    assert_eq!((model.take().len(), other.connections()), (2, 0));
    assert_says(
        text(&caller.records("--kind session_created").await[0]["detail"]["host_ports"]),
        &["11434:"],
    );

    let ran = caller.run(&["--host-port", &world.server.api.port().to_string()], "true").await;
    assert!(ran.code == 2 && ran.err.contains("own server"), "{}", ran.err);
}

#[tokio::test]
#[ignore = "needs namespaces and Python"]
async fn what_a_command_sent_before_it_ended_arrives_whole() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:9000").await.unwrap();
    let read_slowly = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        let mut total = 0;
        loop {
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
            match tokio::io::AsyncReadExt::read(&mut stream, &mut [0; 32 << 10]).await.unwrap() {
                0 => return total,
                length => total += length,
            }
        }
    };
    let script = r#"python3 -c 'import socket; socket.create_connection(("127.0.0.1", 9000)).sendall(bytes(10_000_000))'"#;
    assert_eq!(tokio::join!(caller.run(&["--host-port", "9000"], script), read_slowly).1, 10_000_000);
}
