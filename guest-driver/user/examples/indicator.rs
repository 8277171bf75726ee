//! A server that gives a traffic indicator, and a client that counts the cells of each response.
//!
//! Run it with `cargo run -p pacer-user --example indicator`.

use std::io;
use std::time::Duration;

use pacer_user::{Client, Config, Listener, Name, ShaperConfig, Stream, key};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const CLASSES: &str = r#"
[class.default]
delay = "50ms"
spacing = "200us"
cells = 20
indicator_at = "40ms"   # until then, the application may name another class

[class.large]
delay = "50ms"
spacing = "200us"
cells = 400
nameable = true
"#;

/// Responses up to this size fit the default class.
const SMALL: u32 = 20_000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let key = key::generate()?;
    let config = Config::parse(CLASSES, "CLASSES")?;
    let listener = Listener::bind(([127, 0, 0, 1], 0).into(), &config, &[key]).await?;
    let client = Client::dial(listener.local_addr(), key, Name::DEFAULT, &ShaperConfig::client())?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(respond(stream));
        }
    });

    for size in [100, 15_000, 30_000, 400_000] {
        let before = client.status()?.traffic.cells_received;
        let mut stream = client.connect()?;
        stream.write_u32(size).await?;
        let received = stream.read_to_end(&mut Vec::new()).await?;
        // The shaper publishes its counts every 50 ms.
        tokio::time::sleep(Duration::from_millis(100)).await;
        let cells = client.status()?.traffic.cells_received - before;
        println!("{received:>7} bytes came in {cells:>3} cells");
    }
    Ok(())
}

/// Answers with as many bytes as the request asks for. An observer learns only small or large.
async fn respond(mut stream: Stream) -> io::Result<()> {
    stream.set_abort_on_drop(true);
    let size = stream.read_u32().await?;
    if size > SMALL {
        stream.indicate(Name::new("large").expect("a valid name"))?;
    }
    tokio::io::copy(&mut tokio::io::repeat(b'x').take(size.into()), &mut stream).await?;
    stream.set_abort_on_drop(false);
    stream.shutdown().await
}
