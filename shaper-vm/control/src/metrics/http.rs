//! Just enough HTTP for a scraper and a kubelet: one request a connection, within fixed bounds.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use httparse::Status;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, JoinSet, yield_now};
use tokio::time::{sleep, timeout};

use crate::run_dir::ACCEPT_PAUSE;

/// One more closes the oldest, so that idle connections cannot keep a scraper out.
const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST: usize = 8192;
const OK: &str = "200 OK";
const MAX_HEADERS: usize = 64;
/// The longest that a connection may stay open.
const TIMEOUT: Duration = Duration::from_secs(5);

/// A process that is watched. Its answers come from its last reading, and never wait for the work that they describe.
pub trait Monitored: Send + Sync + 'static {
    /// The page at `/metrics`.
    fn page(&self) -> String;

    /// `/livez`: whether it is better left running than started again.
    fn is_live(&self) -> bool;

    /// `/readyz`: whether it takes new clients.
    fn is_ready(&self) -> bool;
}

/// Answers requests about `subject`, for ever.
pub async fn serve(listener: TcpListener, subject: Arc<impl Monitored>) -> ! {
    let (mut tasks, mut open) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        open.retain(|task| !task.is_finished());
        if open.len() == MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        open.push_back(tasks.spawn(answer(stream, Arc::clone(&subject))));
        yield_now().await;
    }
}

async fn answer(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    subject: Arc<impl Monitored>,
) -> io::Result<()> {
    let exchange = async move {
        let (mut request, mut length) = (vec![0; MAX_REQUEST], 0);
        let response = loop {
            match stream.read(&mut request[length..]).await? {
                0 => return Ok(()),
                more => length += more,
            }
            if let Some(response) = respond(&request[..length], &*subject) {
                break response;
            }
        };
        stream.write_all(response.as_bytes()).await?;
        stream.shutdown().await
    };
    timeout(TIMEOUT, exchange).await?
}

/// The response, or `None` if more of the request is to come.
fn respond(bytes: &[u8], subject: &impl Monitored) -> Option<String> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request.parse(bytes);
    let path = request.path.and_then(|path| path.split('?').next());
    let refuse = |status| (status, "Only GET /metrics, /livez and /readyz are served here.\n".to_owned());
    let probe = |is_so| if is_so { (OK, "yes\n".into()) } else { ("503 Service Unavailable", "no\n".into()) };
    let (status, body) = match (parsed, path) {
        (Ok(Status::Partial), _) if bytes.len() < MAX_REQUEST => return None,
        (Ok(Status::Partial) | Err(httparse::Error::TooManyHeaders), _) => {
            refuse("431 Request Header Fields Too Large")
        }
        (Err(_), _) => refuse("400 Bad Request"),
        _ if !matches!(request.method, Some("GET" | "HEAD")) => refuse("405 Method Not Allowed"),
        (_, Some("/metrics")) => (OK, subject.page()),
        (_, Some("/livez")) => probe(subject.is_live()),
        (_, Some("/readyz")) => probe(subject.is_ready()),
        _ => refuse("404 Not Found"),
    };
    Some(format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\n\
         Allow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if request.method == Some("HEAD") { "" } else { &body }
    ))
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpStream;

    use super::*;

    struct Draining;

    impl Monitored for Draining {
        fn page(&self) -> String {
            "up 1\n".into()
        }

        fn is_live(&self) -> bool {
            true
        }

        fn is_ready(&self) -> bool {
            false
        }
    }

    #[test]
    fn each_request_gets_its_status() {
        let endless = format!("GET /{}", "a".repeat(MAX_REQUEST - 5));
        for (request, status, has_page) in [
            ("GET /metrics?a=b HTTP/1.0\r\n\r\n", "200", true),
            ("HEAD /metrics HTTP/1.1\r\n\r\n", "200", false),
            ("GET /livez HTTP/1.1\r\n\r\n", "200", false),
            ("GET /readyz HTTP/1.1\r\n\r\n", "503", false),
            ("GET / HTTP/1.1\r\n\r\n", "404", false),
            ("POST /metrics HTTP/1.1\r\n\r\n", "405", false),
            ("\x16\x03\x01", "400", false),
            (&endless, "431", false),
        ] {
            let response = respond(request.as_bytes(), &Draining).unwrap();
            assert_eq!((&response[9..12], response.ends_with("up 1\n")), (status, has_page), "{request}");
        }
        assert_eq!(respond(b"GET /metrics HTTP/1.1\r\n", &Draining), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_peer_that_stalls_in_writing_or_reading_is_dropped() {
        for request in ["GET /met", "GET /metrics HTTP/1.1\r\n\r\n"] {
            let (mut peer, stream) = tokio::io::duplex(64);
            peer.write_all(request.as_bytes()).await.unwrap();
            assert_eq!(answer(stream, Arc::new(Draining)).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
        }
    }

    #[tokio::test]
    async fn idle_connections_make_way_for_a_scraper() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve(listener, Arc::new(Draining)));
        let mut peers = Vec::new();
        for _ in 0..=MAX_CONNECTIONS {
            peers.push(TcpStream::connect(address).await.unwrap());
        }
        assert_eq!(peers[0].read(&mut [0]).await.unwrap(), 0);
        // Had the oldest merely run out of time, so would the next have.
        for index in [1, MAX_CONNECTIONS] {
            let mut response = String::new();
            peers[index].write_all(b"GET /metrics HTTP/1.1\r\n\r\n").await.unwrap();
            peers[index].read_to_string(&mut response).await.unwrap();
            assert!(response.ends_with("up 1\n"), "{response}");
        }
    }
}
