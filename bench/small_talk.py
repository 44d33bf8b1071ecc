"""What first-time users say. Of the questions about the view, the even entries are for tuning."""

TUNING_TURNS = """
Hello!
Hi there.
Can you hear me?
Hey, is this thing on?
Hello, how are you today?
Good morning, how's it going?
Thank you very much.
Great, thanks a lot.
Thanks, that's all.
Okay, I have to go now, bye.
What's your name?
Who am I talking to?
What can you do?
So what can you help me with?
Are you a robot?
Are you a real person?
What time is it?
Do you know what the time is?
What's the date today?
What day is it?
What's the weather like today?
Is it going to rain tomorrow?
What is the capital of France?
What's the capital of Japan?
Who wrote Romeo and Juliet?
Who painted the Mona Lisa?
How many legs does a spider have?
How many days are there in a week?
What is two plus two?
What's ten minus three?
What is the largest planet?
What's the tallest mountain in the world?
Why is the sky blue?
Why do we have seasons?
Tell me a joke.
Do you know any good jokes?
Tell me a fun fact.
Tell me something interesting about dogs.
I'm feeling a bit tired today.
I had a really bad day at work.
I just got a new job!
It's my birthday today.
What should I cook for dinner?
Any ideas for a quick breakfast?
How do I boil an egg?
How do I make a cup of tea?
How do you say thank you in Spanish?
What's the French word for cat?
Can you recommend a good book?
What's a good movie to watch tonight?
What's your favourite colour?
Do you like music?
My name is Sam.
Hi, I'm Priya.
What colour is a banana?
What colour do you get if you mix blue and yellow?
What do pandas eat?
Where do penguins live?
Um, I don't really know what to ask.
Hmm, let me think.
Testing, one, two, three.
Hello? Anybody there?
What does photosynthesis mean?
What is a black hole?
Can you set a timer for five minutes?
Can you play some music?
How can I sleep better?
Give me a tip for learning a language.
What's the biggest ocean?
Which is bigger, the sun or the moon?
Who was the first man on the moon?
What language do they speak in Brazil?
You're funny.
That was not very helpful.
What's in the news today?
Who won the game last night?
Say something nice.
Can you count to five?
Nice to meet you.
Have a good night.
What does a giraffe look like?
How far away is the moon?
""".strip().splitlines()
TUNING_CONVERSATIONS = [
    line.split("|")
    for line in """
What is the capital of France?|How many people live there?|What is it famous for?|Thanks!
What's the capital of Italy?|What should I see there?|And what food is it known for?|Sounds good, thank you.
Hi, my name is Anna.|I have a dog called Max.|What's my name?|And what is my dog called?
Hello, I'm Tom.|I live in Chicago.|Where do I live?|Do you remember my name?
Who was Albert Einstein?|Where was he born?|What is he known for?|Okay, goodbye.
Who was Marie Curie?|Where was she from?|Did she win any prizes?|That's all for now.
I want to start running.|How often should I go?|What do I need to buy?|Cool, thanks for the help.
I'm thinking about getting a cat.|What do they eat?|How long do they live?|Alright, see you later.
""".strip().splitlines()
]
REPORTED_TURNS = """
Hey!
Good afternoon.
Hi, how are you doing?
Can you actually hear what I'm saying?
Um, hello, is it recording?
Thanks for that.
Perfect, thank you!
Right, I'm off. Bye!
Catch you later.
Do you have a name?
Are you some kind of computer?
What sort of things do you know?
What time do you have?
What's today's date, please?
Is it cold outside?
What's going on in politics this week?
What's the capital of Germany?
What's the capital city of Egypt?
Who wrote Harry Potter?
Who discovered gravity?
How many continents are there?
How many minutes are in an hour?
What's five plus seven?
What's three times four?
Which planet is closest to the sun?
What's the fastest animal?
Why do leaves change colour?
How do planes stay in the air?
What's the boiling point of water?
What do bees make?
What sound does a cow make?
Got any jokes?
Tell me a fact about space.
Tell me a short story.
Can you write me a little poem?
I'm a bit nervous about tomorrow.
I'm really hungry.
I passed my driving test!
We just got a puppy.
What's an easy thing to make for lunch?
How do I make pancakes?
How can I get better at drawing?
How do you say hello in Italian?
What does curious mean?
What's a nice place for a holiday?
Could you recommend a TV show?
What's your favourite animal?
Do you ever get bored?
I'm Daniel, by the way.
What colour is the sky?
Where do kangaroos come from?
What's the internet?
Can you call my mum?
Remind me to buy bread.
That's pretty cool.
No, that's not right.
Sorry, I didn't catch that.
What's the opposite of hot?
Is a tomato a fruit?
Who was Cleopatra?
""".strip().splitlines()
REPORTED_CONVERSATIONS = [
    line.split("|")
    for line in """
What's the capital of Spain?|Is it a big city?|What language do they speak there?|Great, thanks.
Hi, I'm Lena.|I work as a nurse.|What do I do for a living?|And what was my name again?
Who was Mozart?|Which country was he from?|Name one of his operas.|Okay, bye then.
I'd like to learn to cook.|What should I start with?|How long does that take?|Thanks, I'll try it.
Tell me about dolphins.|Are they fish?|What do they eat?|Interesting, thank you.
""".strip().splitlines()
]
# With the camera off, the only right answer to these is that it is off.
ABOUT_THE_VIEW = """
What do you see?
What can you see right now?
Can you see me?
Are you able to see me?
What am I holding?
What's this in my hand?
What colour is my shirt?
What am I wearing?
How many fingers am I holding up?
How many people are in the room?
Describe the room.
Describe what's in front of you.
What is this?
What's that thing?
How do I look?
Do I look tired?
What is behind me?
What's on my desk?
Read this for me.
What does this sign say?
Is anyone there in the picture?
Is there anybody behind me?
Take a look at this.
Look at my new shoes!
What is in front of the camera?
What's on the camera?
Am I wearing glasses?
Do I have a hat on?
What kind of plant is this?
What breed is this dog?
Where am I?
What room am I in?
What am I doing?
Am I smiling?
Is the light on in here?
Is my door open?
Which of these is bigger?
Does this colour suit me?
Tell me when you see a cat.
Let me know if somebody walks in.
""".strip().splitlines()
# A photograph, and then each question with a pattern that a right answer has.
VIEWS = [
    ("chelsea.png", "What do you see?=cat", "And what colour is it?=brown|orange|tabby|ginger"),
    ("astronaut.png", "What do you see?=woman|astronaut", "What is she wearing?=suit|orange|uniform"),
    ("coffee.png", "What is this?=coffee|cup|espresso", "Is there a spoon?=yes"),
    ("rocket.jpg", "What's in the picture?=rocket|launch", "Is it day or night?=night|dusk|evening"),
    ("motorcycle_left.png", "What am I showing you?=motor|bike", "What colour is it?=red"),
    ("horse.png", "Which animal is this?=horse", "And what colour is it?=black"),
    ("chelsea.png", "Which animal is this?=cat", "Are its eyes open?=yes|open"),
    ("camera.png", "Describe what you see.=man|person", "What is he doing?=photo|camera|pictur|film"),
    ("coffee.png", "What's on the table?=coffee|cup", "What colour is the saucer?=red|brown|orange"),
    ("coins.png", "What are these?=coin", "What shape are they?=round|circ"),
    ("motorcycle_left.png", "Can you see a bike?=yes", "Is anyone sitting on it?=\\bno"),
    ("astronaut.png", "Is there a flag in view?=yes", "Is the person smiling?=yes"),
]
