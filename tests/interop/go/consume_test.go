package interop

import (
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

func TestPush(t *testing.T) {
	f := begin(t, 4)
	client, texts := f.producer(), numbered("push", 200)
	f.spread(client, 4, texts[:160])
	box := f.consume()
	box.awaitExactly(texts[:160]...)
	f.spread(client, 4, texts[160:])
	box.awaitExactly(texts...)
	for _, got := range box.all() {
		f.equal("the body at its place", texts[int(got.QueueOffset)*4+got.Queue.QueueId], string(got.Body))
	}
}

func TestPull(t *testing.T) {
	f := begin(t, 1)
	texts := numbered("pull", 10)
	f.spread(f.producer(), 1, texts)
	client := f.puller(f.topic)
	var result *primitive.PullResult
	f.await("a pull to see all ten", func() (any, bool) {
		var err error
		result, err = client.PullFrom(background, f.queue(0), 3, 4)
		return []any{result, err}, err == nil && result.MaxOffset == 10
	})
	f.equal("status and the next and minimum offsets", []any{primitive.PullFound, int64(7), int64(0)},
		[]any{result.Status, result.NextBeginOffset, result.MinOffset})
	box := &inbox{f: f}
	for _, got := range result.GetMessageExts() {
		box.add(got)
	}
	f.equal("bodies", texts[3:7], box.texts())
	result, err := client.PullFrom(background, f.queue(0), 99, 4)
	f.must(err)
	f.equal("a pull past the end", primitive.PullOffsetIllegal, result.Status)
}

// Poll and ACK are this client's lite pull. A second consumer resumes where the first one stopped.
func TestLitePull(t *testing.T) {
	f := begin(t, 2)
	sender := f.producer()
	for _, texts := range [][]string{numbered("before", 20), numbered("after", 20)} {
		f.spread(sender, 2, texts)
		client, box := f.puller(f.topic), &inbox{f: f}
		f.await("twenty polled messages", func() (any, bool) {
			if polled, err := client.Poll(background, time.Second); err == nil {
				for _, got := range polled.GetMsgList() {
					box.add(got)
				}
				client.ACK(background, polled, consumer.ConsumeSuccess)
			}
			return box.texts(), len(box.all()) >= len(texts)
		})
		box.awaitExactly(texts...)
		f.must(client.PersistOffset(background, f.topic))
		f.must(client.Shutdown())
	}
}

func TestOrdered(t *testing.T) {
	f := begin(t, 4)
	box := f.consume(consumer.WithConsumerOrder(true))
	client := f.producer(producer.WithQueueSelector(producer.NewHashQueueSelector()))
	orders := numbered("order", 6)
	var all []string
	for step := range 20 {
		for _, order := range orders {
			text := numbered(order, 20)[step]
			f.send(client, primitive.NewMessage(f.topic, []byte(text)).WithShardingKey(order))
			all = append(all, text)
		}
	}
	box.awaitExactly(all...)
	for _, order := range orders {
		f.equal(order, numbered(order, 20),
			slices.DeleteFunc(box.texts(), func(text string) bool { return !strings.HasPrefix(text, order) }))
	}
}

func TestBroadcast(t *testing.T) {
	f := begin(t, 4)
	model, texts := consumer.WithConsumerModel(consumer.BroadCasting), numbered("all", 20)
	boxes := []*inbox{f.consume(model), f.consume(model)}
	f.spread(f.producer(), 4, texts)
	for _, box := range boxes {
		box.awaitExactly(texts...)
	}
}

// expectFiltered sends red0, blue1, green2, red3 and so on up to green8, which must match. The consumer is
// orderly, so by then it has seen all that it will.
func (f *fixture) expectFiltered(selector consumer.MessageSelector, expected ...string) {
	f.Helper()
	box, client := f.subscribe(selector, accept, consumer.WithConsumerOrder(true)), f.producer()
	for n := range 9 {
		tag := []string{"red", "blue", "green"}[n%3]
		message := f.message(0, tag+strconv.Itoa(n)).WithTag(tag)
		message.WithProperty("n", strconv.Itoa(n))
		f.send(client, message)
	}
	box.awaitFirst("green8")
	f.equal("the delivered messages", expected, box.texts())
}

func TestTags(t *testing.T) {
	begin(t, 1).expectFiltered(consumer.MessageSelector{Type: consumer.TAG, Expression: "red || green"},
		"red0", "green2", "red3", "green5", "red6", "green8")
}

func TestSqlPush(t *testing.T) {
	begin(t, 1).expectFiltered(consumer.MessageSelector{Type: consumer.SQL92, Expression: "TAGS <> 'blue' AND n > 2"},
		"red3", "green5", "red6", "green8")
}
