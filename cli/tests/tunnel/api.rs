//! An application that uses the API, fetched from with the real `pacer connect`.

use std::io::Write;

use pacer_user::{Config, Listener, Name, key};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::spawn_blocking;

use crate::rig::{Home, expect_end, pattern};

const CLASSES: &str = r#"
shaper = { spin = false, realtime = false }
class.default = { delay = "600ms", spacing = "200us", cells = 10, indicator_at = "500ms" }
class.large = { delay = "600ms", spacing = "200us", cells = 200, nameable = true }
"#;

#[tokio::test]
async fn an_indicator_moves_a_response_to_a_larger_class() {
    let home = Home::new();
    let config = Config::parse(CLASSES, "classes").unwrap();
    let keys = [key::load(home.path("alice.key")).unwrap()];
    let listener = Listener::bind(([127, 0, 0, 1], 0).into(), &config, &keys).await.unwrap();
    let line = format!("connect {} --listen 127.0.0.1:0 --key alice.key", listener.local_addr());

    let client = spawn_blocking(move || {
        let connect = home.start(&line);
        let mut client = connect.open();
        client.write_all(b"?").unwrap();
        expect_end(&client, &pattern(200_000));
        home.traffic("connect", "cells_received", 200);
    });
    let server = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        assert_eq!(stream.read_u8().await.unwrap(), b'?');
        stream.indicate(Name::new("large").unwrap()).unwrap();
        stream.write_all(&pattern(200_000)).await.unwrap();
        drop(stream);
        std::future::pending().await
    };
    tokio::select! {
        fetched = client => fetched.unwrap(),
        never = server => never,
    }
}
