package interop

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

func TestSendSync(t *testing.T) {
	f := begin(t, 4)
	client, box := f.producer(), f.consume()
	for i, text := range numbered("körper-消息", 12) {
		sent := f.message(i%4, text).WithTag("tag").WithKeys([]string{"first", text})
		sent.WithProperty("größe", "值 \"quoted\"")
		sent.Flag = int32(i)
		result := f.send(client, sent)
		f.equal("the place in the reply", place(i%4, int64(i/4)), place(result.MessageQueue.QueueId, result.QueueOffset))

		got := box.awaitFirst(text)
		f.equal("place", place(i%4, int64(i/4)), place(got.Queue.QueueId, got.QueueOffset))
		f.equal("topic, ids, flag and store host", []any{f.topic, result.MsgID, result.OffsetMsgID, sent.Flag, brokerAddr},
			[]any{got.Topic, got.MsgId, got.OffsetMsgId, got.Flag, got.StoreHost})
		for _, name := range []string{"TAGS", "KEYS", "größe"} {
			f.equal(name, sent.GetProperty(name), got.GetProperty(name))
		}
		f.equal("CLUSTER", os.Getenv("INTEROP_CLUSTER_NAME"), got.GetProperty("CLUSTER"))
	}
}

func TestSendAsync(t *testing.T) {
	f := begin(t, 4)
	client, texts := f.producer(), numbered("async", 100)
	var replies sync.Map
	for i, text := range texts {
		f.must(client.SendAsync(background, func(_ context.Context, result *primitive.SendResult, err error) {
			if err != nil {
				replies.Store(text, err)
				return
			}
			replies.Store(text, place(result.MessageQueue.QueueId, result.QueueOffset))
		}, f.message(i%4, text)))
	}
	box := f.consume()
	box.awaitExactly(texts...)
	for _, got := range box.all() {
		f.await("the reply to name the message's place", func() (any, bool) {
			reply, _ := replies.Load(string(got.Body))
			return reply, reply == place(got.Queue.QueueId, got.QueueOffset)
		})
	}
}

func TestSendOneway(t *testing.T) {
	f := begin(t, 2)
	client, texts := f.producer(), numbered("oneway", 50)
	for i, text := range texts {
		f.must(client.SendOneWay(background, f.message(i%2, text)))
	}
	f.consume().awaitExactly(texts...)
}

func TestSendBatch(t *testing.T) {
	f := begin(t, 2)
	client, texts := f.producer(), numbered("batch", 40)
	f.send(client, f.message(1, "single"))
	var batch []*primitive.Message
	for _, text := range texts {
		batch = append(batch, f.message(1, text).WithTag("tag-"+text))
	}
	result := f.send(client, batch...)
	f.equal("the batch's first offset", int64(1), result.QueueOffset)
	ids := strings.Split(result.OffsetMsgID, ",")
	f.equal("the number of ids", len(texts), len(ids))
	box := f.consume()
	for i, text := range texts {
		got := box.awaitFirst(text)
		f.equal("place, id and tag", []string{place(1, int64(i+1)), ids[i], "tag-" + text},
			[]string{place(got.Queue.QueueId, got.QueueOffset), got.OffsetMsgId, got.GetTags()})
	}
}

func TestSendCompressed(t *testing.T) {
	f := begin(t, 1)
	text := strings.Repeat("squeeze me ", 1000)
	f.send(f.producer(), f.message(0, text))
	got := f.consume().awaitFirst(text)
	if got.SysFlag&primitive.FlagCompressed == 0 || int(got.StoreSize) > len(text)/10 {
		f.Fatalf("not stored compressed: sysFlag %d, %d bytes", got.SysFlag, got.StoreSize)
	}
}

func TestAutoCreateTopic(t *testing.T) {
	f := begin(t, 0)
	texts := numbered("auto", 6)
	f.spread(f.producer(), 4, texts)
	f.awaitRoute(f.topic, 4)
	f.consume().awaitExactly(texts...)
}

func TestIllegalMessages(t *testing.T) {
	f := begin(t, 1)
	client := f.producer(producer.WithCompressMsgBodyOverHowmuch(1 << 30))
	wordy := f.message(0, "wordy")
	wordy.WithProperty("long", strings.Repeat("x", 1<<15))
	for _, refusal := range []struct {
		message *primitive.Message
		code    int
	}{
		{f.message(0, strings.Repeat("x", 4<<20+1)), 13},
		{wordy, 13},
		{f.message(1, "no such queue"), 1},
	} {
		_, err := client.SendSync(background, refusal.message)
		if err == nil || !strings.HasPrefix(err.Error(), fmt.Sprintf("CODE: %d,", refusal.code)) {
			f.Fatalf("expected code %d, got %v", refusal.code, err)
		}
	}
	f.equal("the first legal message's offset", int64(0), f.send(client, f.message(0, "legal")).QueueOffset)
}
