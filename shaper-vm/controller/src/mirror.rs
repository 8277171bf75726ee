//! A local copy of what matters in one kind of object, which a watch keeps up to date.

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fmt::{self, Debug};
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use kube::api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tracing::warn;

/// A connection whose server has died gives no error.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// A page is held whole, and an object can have 100 kB.
const PAGE_SIZE: u32 = 50;
/// How long a watch may take to show a write.
const WATCH_LAG: Duration = Duration::from_secs(10);

/// An object's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    /// Empty for an object of the whole cluster.
    pub(crate) namespace: String,
    pub(crate) name: String,
}

impl Key {
    pub(crate) fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub(crate) fn global(name: &str) -> Self {
        Self::new("", name)
    }

    fn of(object: &impl Resource) -> Self {
        Self { namespace: object.namespace().unwrap_or_default(), name: object.name_any() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{}{separator}{}", self.namespace, self.name)
    }
}

pub(crate) type Objects<V> = BTreeMap<Key, V>;

/// A change to one object.
#[derive(Debug, PartialEq)]
pub(crate) enum Write {
    Create(Value),
    /// A JSON merge patch.
    Patch(Value),
    PatchStatus(Value),
    /// Only if it still has this UID.
    Delete(String),
}

pub(crate) struct Mirror<V> {
    client: Client,
    kind: ApiResource,
    /// `None` until the first list is whole. A later list replaces the objects only once it is whole too.
    objects: RefCell<Option<Objects<V>>>,
    /// The latest resource version that the watch has shown.
    seen: watch::Sender<u64>,
    /// The latest that a write has returned.
    written: Cell<u64>,
}

impl<V: PartialEq> Mirror<V> {
    pub(crate) fn new<K: Resource<DynamicType = ()>>(client: &Client) -> Self {
        let (client, kind) = (client.clone(), ApiResource::erase::<K>(&()));
        Self {
            client,
            kind,
            objects: RefCell::default(),
            seen: watch::Sender::default(),
            written: Cell::default(),
        }
    }

    pub(crate) fn objects(&self) -> Option<Ref<'_, Objects<V>>> {
        Ref::filter_map(self.objects.borrow(), Option::as_ref).ok()
    }

    /// Keeps what `read` makes of each object, and notifies `changed` when that changes.
    ///
    /// `K` has no fixed fields, so that no object can fail the list that it is in.
    pub(crate) async fn follow<K>(
        &self,
        config: watcher::Config,
        read: impl Fn(K) -> Option<V>,
        changed: &Notify,
    ) -> Infallible
    where
        K: Resource<DynamicType = ApiResource> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let api = Api::<K>::all_with(self.client.clone(), &self.kind);
        let mut events = pin!(watcher(api, config.page_size(PAGE_SIZE)).default_backoff());
        let (mut listed, mut latest) = (Objects::new(), 0);
        while let Some(event) = events.next().await {
            if let Ok(Event::InitApply(object) | Event::Apply(object) | Event::Delete(object)) = &event {
                latest = version(object).max(latest);
            }
            let is_news = match event {
                Ok(Event::Init) => {
                    listed.clear();
                    continue;
                }
                Ok(Event::InitApply(object)) => {
                    let key = Key::of(&object);
                    listed.extend(read(object).map(|value| (key, value)));
                    continue;
                }
                Ok(Event::InitDone) => {
                    self.objects.replace(Some(std::mem::take(&mut listed)));
                    true
                }
                Ok(Event::Apply(object)) => self.set(Key::of(&object), read(object)),
                Ok(Event::Delete(object)) => self.set(Key::of(&object), None),
                Err(error) => {
                    warn!("cannot watch {}: {error}", self.kind.plural);
                    continue;
                }
            };
            self.seen.send_replace(latest);
            if is_news {
                changed.notify_one();
            }
        }
        unreachable!("a watcher with the default backoff never ends")
    }

    /// Returns whether anything changed.
    fn set(&self, key: Key, value: Option<V>) -> bool {
        let mut objects = self.objects.borrow_mut();
        let Some(objects) = objects.as_mut().filter(|objects| objects.get(&key) != value.as_ref()) else {
            return false;
        };
        match value {
            Some(value) => objects.insert(key, value),
            None => objects.remove(&key),
        };
        true
    }

    /// An object that is gone needs no patch or deletion, so that is no error.
    pub(crate) async fn write(&self, key: &Key, write: Write) -> kube::Result<()> {
        let written = timeout(WRITE_TIMEOUT, self.send(key, write)).await;
        written.map_err(|elapsed| kube::Error::Service(elapsed.into()))?
    }

    async fn send(&self, key: &Key, write: Write) -> kube::Result<()> {
        let (name, client) = (&key.name, self.client.clone());
        let api: Api<DynamicObject> = match key.namespace.as_str() {
            "" => Api::all_with(client, &self.kind),
            namespace => Api::namespaced_with(client, namespace, &self.kind),
        };
        let field_manager = Some(env!("CARGO_PKG_NAME").to_owned());
        let patching = PatchParams { field_manager: field_manager.clone(), ..PatchParams::default() };
        let is_creation = matches!(write, Write::Create(_));
        let written = match write {
            Write::Create(data) => {
                let mut object = DynamicObject::new(name, &self.kind).data(data);
                if let Some(metadata) = object.data.as_object_mut().and_then(|data| data.remove("metadata")) {
                    object.metadata = serde_json::from_value(metadata).map_err(kube::Error::SerdeError)?;
                    object.metadata.name = Some(name.clone());
                }
                api.create(&PostParams { field_manager, dry_run: false }, &object).await.map(Some)
            }
            Write::Patch(patch) => api.patch(name, &patching, &Patch::Merge(patch)).await.map(Some),
            Write::PatchStatus(patch) => {
                api.patch_status(name, &patching, &Patch::Merge(patch)).await.map(Some)
            }
            Write::Delete(uid) => {
                let preconditions = Preconditions { uid: Some(uid), resource_version: None };
                api.delete(name, &DeleteParams::default().preconditions(preconditions))
                    .await
                    .map(|it| it.left())
            }
        };
        match written {
            Ok(object) => self.written.update(|latest| object.as_ref().map_or(0, version).max(latest)),
            Err(kube::Error::Api(status)) if status.is_not_found() && !is_creation => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Waits until the objects show all that was written, so that it is not written again.
    pub(crate) async fn catch_up(&self) {
        let (written, mut seen) = (self.written.take(), self.seen.subscribe());
        let _ = timeout(WATCH_LAG, seen.wait_for(|&seen| seen >= written)).await;
    }
}

/// These rise with each write to a kind of object. If they did not, the cost would be a repeated write.
fn version(object: &impl Resource) -> u64 {
    object.meta().resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0)
}

/// Takes a top-level field, such as `spec`, out of an object.
pub(crate) fn take<T: DeserializeOwned>(object: &mut DynamicObject, field: &str) -> serde_json::Result<T> {
    serde_json::from_value(object.data.get_mut(field).map(Value::take).unwrap_or_default())
}
